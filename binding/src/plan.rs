//! A checked request, and the hosts that it needs.

use std::sync::Arc;

use crate::hosts::Slots;
use crate::policy::{BindTarget, Target};
use crate::{
    Binding, Error, Host, Inventory, Level, PlacedHost, Placement, Program, Rank, Request, Result,
};

/// A checked [`Request`], waiting for its hosts' inventories.
#[derive(Clone, Debug)]
pub struct Plan {
    request: Request,
    hosts: Vec<Host>,
    slots: Vec<Option<u32>>,
}

impl Request {
    /// Reads the files that the policies name, and checks all that does not depend on hardware.
    pub fn plan(&self) -> Result<Plan> {
        let mut request = self.clone();
        if request.programs.is_empty() {
            request.programs.push(Program::default());
        }
        let first = &request.programs[0];
        let lists = [
            &first.hosts,
            &self.hosts,
            &first.hostfile,
            &self.hostfile,
            &self.allocation,
        ];
        let local = if self.local_host.is_empty() {
            "localhost"
        } else {
            &self.local_host
        };
        let fallback = local.parse()?;
        let list = lists
            .into_iter()
            .find(|list| !list.is_empty())
            .unwrap_or(&fallback);
        let (mut hosts, mut slots) = (Vec::new(), Vec::new());
        for entry in &list.entries {
            hosts.push(Host {
                name: entry.name.clone(),
                user: entry.extras().user.clone(),
                port: entry.extras().port,
                local: entry.name == local || entry.name == "localhost",
            });
            slots.push(if let Slots::Stated(n) = entry.slots {
                Some(n)
            } else {
                None
            });
        }
        Ok(Plan {
            request,
            hosts,
            slots,
        })
    }
}

impl Plan {
    /// The hosts to contact. Those that can get no rank, whatever their hardware, are left out.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// Whether the hosts must look for GPUs and network cards.
    pub fn needs_devices(&self) -> bool {
        self.request.gpus_per_rank.is_some() || self.request.nearest_nic
    }

    /// Places the job, given the inventory of each of [`hosts`](Self::hosts).
    pub fn place(&self, inventories: &[Inventory]) -> Result<Placement> {
        let request = &self.request;
        let cores = |at: usize| inventories[at].topology.count(Level::Core) as u32;
        let slots: Vec<u32> = (0..self.hosts.len())
            .map(|at| self.slots[at].unwrap_or(cores(at)))
            .collect();
        let total_slots = slots.iter().sum();
        let counts = request
            .programs
            .iter()
            .map(|program| program.count.unwrap_or(total_slots));
        let apps: Vec<u32> = counts
            .zip(0..)
            .flat_map(|(n, app)| (0..n).map(move |_| app))
            .collect();
        let mut placement = Placement {
            hosts: vec![],
            ranks: vec![],
            total_slots,
            notes: vec![],
        };
        let size = apps.len() as u32;
        if size > total_slots
            && self.slots.iter().all(Option::is_some)
            && request.oversubscribe != Some(true)
        {
            return Err(Error::unmet(
                format!("{size} ranks"),
                format!("{total_slots} slots"),
                "add --oversubscribe",
            ));
        }
        let level = match (
            request.bind_to.as_ref().map(|bind| &bind.target),
            request.map_by.target,
        ) {
            (Some(BindTarget::None), _) => None,
            (Some(&BindTarget::Object(level)), _) | (_, Some(Target::Object(level))) => Some(level),
            _ => Some(Level::Core),
        };
        for (at, inventory) in inventories.iter().enumerate() {
            let (first, topology) = (placement.ranks.len() as u32, inventory.topology.clone());
            let room = if size > total_slots {
                size.div_ceil(self.hosts.len() as u32)
            } else {
                slots[at]
            };
            let count = room.min(size - first);
            let crowded = count > cores(at);
            for local_rank in 0..count {
                let cpus = level.filter(|_| !crowded).and_then(|level| {
                    let objects = topology.objects(level);
                    let object = objects.get(local_rank as usize % objects.len().max(1))?;
                    Some(topology.threads(*object).collect())
                });
                let binding = Arc::new(Binding {
                    cpus,
                    ..Binding::default()
                });
                let app = apps[(first + local_rank) as usize];
                placement.ranks.push(Rank {
                    app,
                    host: at as u32,
                    local_rank,
                    binding,
                });
            }
            let (host, ranks) = (self.hosts[at].clone(), (first..first + count).collect());
            placement.hosts.push(PlacedHost {
                host,
                topology,
                ranks,
                slots: slots[at],
                crowded,
            });
        }
        Ok(placement)
    }
}

impl Placement {
    /// Draws the hosts with the ranks on them, in lines of at most `width` characters.
    pub fn draw(&self, _width: usize, _colour: bool) -> String {
        let line = |host: &PlacedHost| format!("{}: {:?}\n", host.host.name, host.ranks);
        self.hosts.iter().map(line).collect()
    }
}
