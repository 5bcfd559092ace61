//! Holds what the tests of several modules share.

use std::sync::Arc;

use crate::job::Job;
use crate::{App, Namespace, NamespaceId};

pub(crate) fn sample(nodes: &[u32], node: u32) -> Arc<Job> {
    let ranks: crate::RankMap = nodes.iter().copied().collect();
    let hosts: Vec<_> = (0..ranks.node_count())
        .map(|node| format!("n{node}"))
        .collect();
    let app = App {
        ranks: ranks.size(),
        argv: vec!["app".into()],
        ..App::default()
    };
    let spec = Namespace::new("job@1".into(), hosts, ranks, node, vec![app]);
    spec.validate().unwrap();
    Arc::new(Job::new(NamespaceId(0), spec))
}
