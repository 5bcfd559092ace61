//! Finds room for a spawn beside the running ranks, and makes its plan.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use prun_binding::{Host, HostUsage, PlacedHost, Placement, SpawnOutcome};
use prun_pmix_server::{Namespace, Peer, Refusal};

use super::request::{Ancestry, SpawnRequest};
use super::{Refused, Spawns, State, may_grow};
use crate::root::Root;
use crate::root::rank_states::Terms;
use crate::wire::launch::{InputRoute, JobInfo, SpawnParent};
use crate::wire::{JobId, Node};
use crate::{Plan, network};

/// How long a spawn waits for the slots of spawned ranks, which may be on their way out.
const FREE_SLOT_WAIT: Duration = Duration::from_secs(3);
/// Open MPI counts a family's jobs in 16 bits.
const MAX_JOBS: JobId = u16::MAX as JobId - 1;

fn invalid(why: impl ToString) -> Refused {
    (Refusal::Invalid, Some(why.to_string()))
}

impl Root {
    /// Leaves the spawn in a state in which it waits for something.
    pub(super) fn place_spawn(&mut self, now: Instant) -> Result<(), Refused> {
        let (Some((asker, spawn)), Some(room)) = (self.spawns.queue.front(), &mut self.spawns.room)
        else {
            return Err((Refusal::Failed, None));
        };
        if self.progress.launches() > MAX_JOBS {
            return Err((
                Refusal::Full,
                Some(format!("a job can spawn at most {MAX_JOBS} others")),
            ));
        }
        let parent = self
            .progress
            .job(asker.proc.job)
            .and_then(|job| Some((job.plan.clone()?, job.terms)));
        let (first, (parent, terms)) = self
            .plan
            .clone()
            .zip(parent)
            .ok_or((Refusal::NotFound, None))?;
        let app = parent.job().app_of(asker.proc.rank).unwrap_or(0);
        let origin = terms.origin.unwrap_or(app);
        let ancestry = Ancestry {
            first: first.job(),
            origin: &first.job().apps[origin],
            parent: &parent.job().apps[app],
            chosen: parent.environment(asker.proc.rank),
        };
        let spawn_request = SpawnRequest::new(spawn, room, &ancestry).map_err(invalid)?;
        if may_grow(&self.spec) {
            room.add_hosts(&spawn_request.hosts).map_err(invalid)?;
        }
        let lineage = SpawnParent {
            parent: Peer {
                job: parent.job().name.clone(),
                rank: Some(asker.proc.rank),
            },
            inherited: spawn.inherited.clone(),
        };
        let terms = Terms {
            awaited: spawn.awaited,
            notify: spawn.notify,
            origin: Some(origin),
            ..terms
        };
        match self.fit(&spawn_request).map_err(invalid)? {
            SpawnOutcome::NeedsInventories(hosts) => self.add_hosts(&hosts),
            SpawnOutcome::Full(error) => {
                let any_spawned = self
                    .progress
                    .known()
                    .any(|(id, job, _)| id > 0 && job.running > 0);
                if !any_spawned || *self.spawns.patience.get_or_insert(now + FREE_SLOT_WAIT) <= now
                {
                    return Err((Refusal::Full, Some(error.to_string())));
                }
                self.spawns.state = State::Vacancy;
            }
            SpawnOutcome::Placed {
                placement,
                hosts,
                cpus_per_rank,
            } => {
                let placement = self.by_node(placement, &hosts);
                let plan = self
                    .describe(&first, placement, spawn_request, lineage)
                    .map_err(invalid)?;
                self.launch_spawn(
                    plan.into(),
                    Terms {
                        cpus_per_rank,
                        ..terms
                    },
                );
            }
        }
        Ok(())
    }

    fn fit(&self, spawn_request: &SpawnRequest) -> prun_binding::Result<SpawnOutcome> {
        let Spawns {
            room: Some(room),
            agents,
            host_inventory,
            ..
        } = &self.spawns
        else {
            unreachable!("the roll is called before a spawn is placed");
        };
        let mut by_node = HashMap::<Node, Vec<_>>::new();
        for (_, job, plan) in self.progress.known().filter(|(_, job, _)| job.running > 0) {
            for (rank, _) in plan
                .placement()
                .ranks
                .iter()
                .zip(&job.exits)
                .filter(|(_, exit)| exit.is_none())
            {
                by_node
                    .entry(rank.host)
                    .or_default()
                    .push((&*rank.binding, job.terms.cpus_per_rank));
            }
        }
        let tenants = |host| match agents.get(&host) {
            Some(node) => HostUsage {
                inventory: host_inventory.facts(*node).map(|(inventory, _)| inventory),
                ranks: by_node.remove(node).unwrap_or_default(),
            },
            None => HostUsage::default(),
        };
        room.place(
            &spawn_request.request,
            &(0..room.hosts().len()).map(tenants).collect::<Vec<_>>(),
        )
    }

    /// The same placement with a host for every node, as in the first job.
    fn by_node(&self, mut placement: Placement, hosts: &[usize]) -> Placement {
        let nodes: Vec<_> = hosts.iter().map(|host| self.spawns.agents[host]).collect();
        let idle = |name| {
            let mut idle = PlacedHost::clone(&placement.hosts[0]);
            (idle.ranks, idle.slots, idle.crowded) = (Vec::new(), 0, false);
            idle.host = Host::default();
            idle.host.name = name;
            idle
        };
        let mut all: Vec<_> = self
            .spawns
            .host_names(&self.spec)
            .into_iter()
            .map(idle)
            .collect();
        for (placed, &node) in placement.hosts.drain(..).zip(&nodes) {
            all[node as usize] = placed;
        }
        placement.hosts = all;
        placement
            .ranks
            .iter_mut()
            .for_each(|rank| rank.host = nodes[rank.host as usize]);
        placement
    }

    fn describe(
        &mut self,
        first: &Plan,
        placement: Placement,
        spawn_request: SpawnRequest,
        lineage: SpawnParent,
    ) -> Result<Plan, crate::Failure> {
        let SpawnRequest {
            mut apps,
            search_path,
            ignored,
            ..
        } = spawn_request;
        for key in ignored {
            self.note(format!("the info key {key} has no effect on a spawn"));
        }
        let (id, old) = (self.progress.launches(), first.job());
        for app in &mut apps {
            // Open MPI lists the sets of all jobs, and fails on a rank that is in none.
            if old.apps.iter().any(|app| app.process_set.is_some()) {
                app.process_set
                    .get_or_insert_with(|| format!("prun://job/{id}"));
            }
        }
        let networks = self.spawns.host_inventory.networks();
        let choices = match self.spec.job.interface {
            Some(_) => network::choose(&self.spec, &placement, &networks)?,
            None => {
                // A host whose agent has left and come back is in here twice.
                let mut nodes: Vec<_> = self
                    .spawns
                    .agents
                    .values()
                    .map(|&node| node as usize)
                    .collect();
                nodes.sort_unstable();
                let used: Vec<_> = nodes.iter().map(|&node| &networks[node]).collect();
                let mut choices = vec![Vec::new(); networks.len()];
                (nodes.iter().zip(network::avoid_shared_addresses(&used)))
                    .for_each(|(&node, own)| choices[node] = own);
                choices
            }
        };
        let job = JobInfo {
            name: Namespace::spawned_name(&old.name, id),
            apps,
            search_path,
            input: InputRoute::Nowhere,
            report_bindings: false,
            lineage: Some(lineage),
            ..old.clone()
        };
        Ok(first.spawned(placement, job, choices))
    }
}
