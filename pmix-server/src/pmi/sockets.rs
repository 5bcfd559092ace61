//! Each job's PMI port and the connections to it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use mio::net::TcpStream;
use mio::{Interest, Registry};

use super::engine::{ClientId, Engine, Output};
use crate::collectives::{Collective, Gathered};
use crate::context::{Command, Context};
use crate::job::{Job, digest};
use crate::loopback::{Port, Source, connection_problem, read_some, write_some};
use crate::{Answer, Error, Loss, NamespaceId, Process};

struct Service {
    job: Arc<Job>,
    port: Port,
    engine: Engine,
}

struct Connection {
    stream: TcpStream,
    namespace: NamespaceId,
    /// While answers are waiting here, no more requests are read.
    unsent: Vec<u8>,
}

pub(crate) struct Sockets {
    context: Arc<Context>,
    registry: Registry,
    services: HashMap<NamespaceId, Service>,
    connections: HashMap<ClientId, Connection>,
    next_client: ClientId,
}

impl Sockets {
    pub(crate) fn new(context: Arc<Context>, registry: Registry) -> Self {
        Self {
            context,
            registry,
            services: HashMap::new(),
            connections: HashMap::new(),
            next_client: 0,
        }
    }

    /// A client names only its rank, so each job has a port of its own.
    pub(crate) fn add(&mut self, job: Arc<Job>) -> Result<(), Error> {
        let port = Port::open(&self.registry, Source::PmiPort.token(job.id.0 as usize))?;
        let context = self.context.clone();
        let topology_file = move || Some(context.topology_file()?.into_os_string().into_vec());
        let engine = Engine::new(job.clone(), Box::new(topology_file));
        self.services.insert(job.id, Service { job, port, engine });
        Ok(())
    }

    pub(crate) fn remove(&mut self, namespace: NamespaceId) {
        self.services.remove(&namespace);
        self.connections
            .retain(|_, connection| connection.namespace != namespace);
    }

    pub(crate) fn in_barrier(&self) -> Vec<Process> {
        let services = self.services.iter();
        services
            .flat_map(|(id, service)| service.engine.in_barrier().map(|rank| id.rank(rank)))
            .collect()
    }

    pub(crate) fn address(&self, namespace: NamespaceId) -> Option<SocketAddr> {
        Some(self.services.get(&namespace)?.port.address)
    }

    pub(crate) fn accept(&mut self, namespace: NamespaceId) {
        let Some(service) = self.services.get_mut(&namespace) else {
            return;
        };
        while let Some(mut stream) = service.port.accept(&*self.context.host) {
            let id = self.next_client;
            self.next_client += 1;
            let interest = Interest::READABLE | Interest::WRITABLE;
            match self
                .registry
                .register(&mut stream, Source::PmiClient.token(id), interest)
            {
                Ok(()) => {
                    service.engine.handle_open(id);
                    self.connections.insert(
                        id,
                        Connection {
                            stream,
                            namespace,
                            unsent: Vec::new(),
                        },
                    );
                }
                Err(error) => self.context.host.problem(connection_problem(&error)),
            }
        }
    }

    /// Serves a connection until it has no more to say or takes no more.
    pub(crate) fn pump(&mut self, id: ClientId) {
        let mut buffer = [0; 4096];
        while let Some(connection) = self.connections.get_mut(&id) {
            connection.flush();
            let namespace = connection.namespace;
            let Some(service) = self
                .services
                .get_mut(&namespace)
                .filter(|_| connection.unsent.is_empty())
            else {
                return;
            };
            match read_some(&connection.stream, &mut buffer) {
                Some([]) => return,
                Some(bytes) => service.engine.handle_bytes(id, bytes),
                None => {
                    service.engine.handle_close(id);
                    self.connections.remove(&id);
                }
            }
            self.act(namespace);
        }
    }

    /// Reads what a rank sent just before it exited: an abort is not always waited for.
    pub(crate) fn drain(&mut self, process: Process) {
        let Some(service) = self.services.get(&process.namespace) else {
            return;
        };
        for id in service.engine.clients_of(process.rank) {
            self.pump(id);
        }
    }

    pub(crate) fn barrier_done(&mut self, namespace: NamespaceId, gathered: Option<Gathered>) {
        let partial = gathered.as_ref().is_some_and(|gathered| gathered.partial);
        let data = gathered.map(|gathered| gathered.data);
        self.tell(namespace, |engine| {
            engine.handle_fence(data.as_deref(), partial)
        });
    }

    pub(crate) fn answered(&mut self, namespace: NamespaceId, number: u64, answer: Option<Answer>) {
        self.tell(namespace, |engine| engine.handle_answer(number, answer));
    }

    pub(crate) fn lose(&mut self, process: Process, loss: Loss) {
        self.tell(process.namespace, |engine| {
            engine.handle_loss(process.rank, loss)
        });
    }

    fn tell(&mut self, namespace: NamespaceId, input: impl FnOnce(&mut Engine)) {
        if let Some(service) = self.services.get_mut(&namespace) {
            input(&mut service.engine);
            self.act(namespace);
        }
    }

    fn act(&mut self, namespace: NamespaceId) {
        let Some(Service { job, engine, .. }) = self.services.get_mut(&namespace) else {
            return;
        };
        let host = &*self.context.host;
        while let Some(output) = engine.poll_output() {
            match output {
                Output::Send(id, bytes) => {
                    if let Some(connection) = self.connections.get_mut(&id) {
                        connection.unsent.extend_from_slice(&bytes);
                        connection.flush();
                    }
                }
                Output::Close(id) => drop(self.connections.remove(&id)),
                Output::Joined(rank) => job.join(rank, host),
                Output::Finalized(rank) => job.finalize(rank, host),
                Output::Abort {
                    rank,
                    code,
                    message,
                } => job.abort(rank, code, &message, host),
                Output::Problem(message) => host.problem(message),
                Output::Ask {
                    number,
                    rank,
                    request,
                } => {
                    let reply = self
                        .context
                        .reply(move |answer| Command::PmiAnswer(namespace, number, answer));
                    host.ask(namespace.rank(rank), request, reply);
                }
                Output::Fence(data) => {
                    let reply = self
                        .context
                        .reply(move |gathered| Command::PmiBarrier(namespace, gathered));
                    self.context.post(Command::Enter(Collective {
                        key: [&b"pmi"[..], &digest(job.spec.name.bytes()).to_le_bytes()].concat(),
                        members: vec![(job.clone(), None)],
                        data,
                        done: Box::new(|gathered| {
                            if let Some(gathered) = gathered {
                                reply.send(gathered)
                            }
                        }),
                    }));
                }
            }
        }
    }
}

impl Connection {
    /// A peer that has gone takes everything: what it sent is still to be read.
    fn flush(&mut self) {
        let sent = write_some(&self.stream, &self.unsent).unwrap_or(self.unsent.len());
        self.unsent.drain(..sent);
    }
}
