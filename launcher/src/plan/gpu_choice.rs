//! Takes the lists of GPUs that the user exported to the hosts on which they hold.

use std::borrow::Cow;
use std::collections::HashSet;

use prun_binding::{Inventory, Placement};

use crate::spec::Spec;
use crate::text::counted;
use crate::variables::gpus::{GpuList, Misfit, is_within};
use crate::wire::Node;

/// Each list, with the nodes that keep their own.
#[derive(Default)]
pub(super) struct GpuChoice(Vec<(GpuList, HashSet<Node>)>);

impl GpuChoice {
    /// Puts the lists into the hosts' inventories, and gives notes on where they do not hold.
    pub(super) fn apply(
        spec: &Spec,
        inventories: &mut Cow<'_, [Inventory]>,
    ) -> (Self, Vec<String>) {
        let mut lists = GpuList::exported(&spec.environment);
        lists.retain(|list| {
            spec.forwards(list.name.as_ref()) && !spec.set.iter().any(|(name, _)| name == list.name)
        });
        // A pool has by now set GPUs aside for the job, and other jobs have the rest.
        let dealt = spec.job.pool.is_some() && spec.request.resource_needs().gpus_per_rank > 0;
        let (mut choice, mut notes) = (Self::default(), Vec::new());
        for list in lists {
            let (mut exempt, mut note) = (HashSet::new(), None);
            for ((node, host), inventory) in (0..).zip(spec.hosts()).zip(inventories.iter()) {
                let granted = list
                    .granted(&inventory.gpus)
                    .filter(|_| spec.in_slurm || dealt);
                let fit = match granted {
                    Some(granted) if dealt && is_within(granted, &list.value) => Ok(()),
                    _ => list.fit(host, spec.hosts().len(), granted),
                };
                let Err(misfit) = fit else { continue };
                exempt.insert(node);
                note.get_or_insert_with(|| {
                    let why = match misfit {
                        Misfit::OutsideGrant => {
                            format!("the job was granted {} there", granted.unwrap_or_default())
                        }
                        Misfit::NamesOtherHostsGpus => {
                            "a GPU's UUID is valid on one host only".into()
                        }
                    };
                    let (name, value, host) = (list.name, &list.value, &host.name);
                    format!("{name}={value} has no effect on {host}: {why}")
                });
            }
            notes.extend(note.map(|note| match exempt.len() {
                1 => note,
                count => format!("{note} (likewise on {})", counted(count - 1, "other host")),
            }));
            choice.0.push((list, exempt));
        }
        for (list, exempt) in choice.0.iter().filter(|_| !dealt) {
            let all = (0..).zip(inventories.to_mut());
            for (_, inventory) in all.filter(|(node, _)| !exempt.contains(node)) {
                list.replace(&mut inventory.gpus);
            }
        }
        (choice, notes)
    }

    /// Adapts the lists to a placement that gives each rank GPUs of its own.
    pub(super) fn follow(&mut self, placement: &Placement) {
        if let Some(rank) = placement.ranks.first() {
            for (list, _) in &mut self.0 {
                list.follow(&rank.binding.variables);
            }
        }
    }

    /// The variables for all ranks of a node.
    pub(super) fn variables(&self, node: Node) -> impl Iterator<Item = (String, String)> {
        let holding = self.0.iter().filter(move |(_, own)| !own.contains(&node));
        holding.map(|(list, _)| (list.name.into(), list.value.clone()))
    }
}
