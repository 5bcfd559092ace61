//! Puts the nodes' accounts of their tasks together into one job.
//!
//! Slurm's variables do not give the layout of a cyclic or arbitrary step; its nodes know it.

use std::collections::{BTreeMap, HashMap};

use super::messages::Hello;
use crate::network::{self, Choices};
use crate::wire::Node;
use crate::wire::launch::{App, JobInfo};
use crate::words::list;

/// The job of these nodes, unless their ranks do not make up one. Each has at least one.
pub(super) fn job(name: String, hellos: &[Hello]) -> Option<JobInfo> {
    let size = hellos.iter().map(|hello| hello.ranks.len()).sum();
    let mut nodes: Vec<Option<Node>> = vec![None; size];
    let mut components = BTreeMap::new();
    for (node, hello) in (0..).zip(hellos) {
        for &rank in &hello.ranks {
            *nodes.get_mut(rank as usize)? = Some(node);
        }
        components.entry(hello.first).or_insert(hello);
    }
    let ends = components.keys().skip(1).copied().chain([size as u32]);
    let app = |(hello, end): (&&Hello, u32)| {
        let (program, args) = hello.argv.split_first()?;
        Some(App {
            end,
            program: program.into(),
            args: args.into(),
            directory: hello.directory.clone(),
            ..App::default()
        })
    };
    // Two components may share a node. Each has its own server there, so PMIx needs two names.
    let mut seen = HashMap::new();
    let host = |hello: &Hello| match *seen
        .entry(hello.host.clone())
        .and_modify(|count| *count += 1)
        .or_insert(0)
    {
        0 => hello.host.clone(),
        count => format!("{}+{count}", hello.host),
    };
    Some(JobInfo {
        name,
        hosts: hellos.iter().map(host).collect(),
        ranks: nodes.into_iter().collect::<Option<_>>()?,
        universe_size: size as u32,
        apps: components
            .values()
            .zip(ends)
            .map(app)
            .collect::<Option<_>>()?,
        ..JobInfo::default()
    })
}

/// Each node's variables that keep its ranks off interfaces which lead nowhere.
pub(super) fn interfaces(hellos: &[Hello]) -> Choices {
    let hosts: BTreeMap<_, _> = hellos
        .iter()
        .map(|hello| (&hello.host, &hello.network))
        .collect();
    let choices = network::avoid_shared_addresses(&hosts.values().copied().collect::<Vec<_>>());
    let choices: HashMap<_, _> = hosts.keys().zip(choices).collect();
    hellos
        .iter()
        .map(|hello| choices[&&hello.host].clone())
        .collect()
}

/// What the user reads before the tasks start: the nodes' notes, and the bindings in rank order.
pub(super) fn preface(hellos: &[Hello]) -> String {
    let (mut notes, mut bindings) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for hello in hellos {
        hello
            .notes
            .iter()
            .for_each(|note| notes.entry(note).or_default().push(&hello.host));
        for (rank, place) in hello.ranks.iter().zip(&hello.bindings) {
            bindings.insert(
                rank,
                format!("prun: rank {rank} on {} {place}\n", hello.host),
            );
        }
    }
    let notes = notes
        .into_iter()
        .map(|(note, hosts)| format!("prun: {}: {note}\n", list(hosts)));
    notes.chain(bindings.into_values()).collect()
}
