//! The name service of a job and those that it spawns, as a state machine: publish, look up and
//! withdraw.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use prun_pmix_server::{Answer, DataRange, Peer, Persistence, Published, Refusal, Request};

use crate::wire::node_event::Asker;
use crate::wire::{JobId, Proc};

/// The most that may be published at once, counting `ENTRY_COST` more for each value.
const MAX_STORED: usize = 256 << 20;
const ENTRY_COST: usize = 256;

struct Entry {
    owner: Asker,
    /// Its owner's job.
    job: String,
    value: Vec<u8>,
    data_range: DataRange,
    persistence: Persistence,
}

impl Entry {
    fn is_for(&self, asker: &Asker) -> bool {
        match self.data_range {
            DataRange::Rank => asker.proc == self.owner.proc,
            DataRange::Node => asker.node == self.owner.node,
            DataRange::Job => asker.proc.job == self.owner.proc.job,
            DataRange::All => true,
        }
    }

    fn cost(&self, key: &str) -> usize {
        key.len() + self.value.len() + ENTRY_COST
    }
}

struct Lookup {
    asker: Asker,
    keys: Vec<String>,
    at_least: usize,
    due: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct NameService {
    /// Each key's values, the oldest first.
    entries: BTreeMap<String, Vec<Entry>>,
    stored: usize,
    waiting: Vec<Lookup>,
    answers: VecDeque<(Asker, Answer)>,
}

impl NameService {
    /// Takes a request of a rank of the job called `job`, or gives it back if it is not for us.
    pub(crate) fn handle(
        &mut self,
        now: Instant,
        asker: Asker,
        job: &str,
        request: Request,
    ) -> Option<Request> {
        match request {
            Request::Publish {
                entries,
                data_range,
                persistence,
            } => {
                let entry = |value| Entry {
                    owner: asker,
                    job: job.into(),
                    value,
                    data_range,
                    persistence,
                };
                let entries = entries.into_iter().map(|(key, value)| (key, entry(value)));
                let answer = self.publish(entries.collect());
                self.answers.push_back((asker, answer));
                for lookup in std::mem::take(&mut self.waiting) {
                    self.look_up(lookup);
                }
            }
            Request::Lookup {
                keys,
                at_least,
                timeout,
            } => self.look_up(Lookup {
                asker,
                at_least: keys.len().min(at_least as usize),
                keys,
                due: timeout.map(|timeout| crate::sys::poll::after(now, timeout)),
            }),
            Request::Unpublish(keys) => {
                let is_named = |key: &String| keys.is_empty() || keys.contains(key);
                let any = self.remove(|key, entry| entry.owner.proc == asker.proc && is_named(key));
                let answer = if any || keys.is_empty() {
                    Answer::Done
                } else {
                    Answer::Refused(Refusal::NotFound)
                };
                self.answers.push_back((asker, answer));
            }
            other => return Some(other),
        }
        None
    }

    /// Stores all of the entries, or none.
    fn publish(&mut self, entries: Vec<(String, Entry)>) -> Answer {
        let is_taken = |(key, new): &(String, Entry)| {
            self.entries.get(key).into_iter().flatten().any(|old| {
                let in_turn = [old, new]
                    .iter()
                    .all(|it| it.persistence == Persistence::FirstRead);
                old.data_range == new.data_range && old.is_for(&new.owner) && !in_turn
            })
        };
        let cost: usize = entries.iter().map(|(key, entry)| entry.cost(key)).sum();
        if entries.iter().any(is_taken) {
            return Answer::Refused(Refusal::Duplicate);
        }
        if self.stored + cost > MAX_STORED {
            return Answer::Refused(Refusal::Full);
        }
        self.stored += cost;
        for (key, entry) in entries {
            self.entries.entry(key).or_default().push(entry);
        }
        Answer::Done
    }

    /// The value with the narrowest audience hides the others.
    fn find(&self, key: &str, asker: &Asker) -> Option<usize> {
        let entries = self.entries.get(key)?.iter().enumerate();
        let visible = entries.filter(|(_, entry)| entry.is_for(asker));
        visible
            .min_by_key(|(_, entry)| entry.data_range)
            .map(|(at, _)| at)
    }

    fn look_up(&mut self, lookup: Lookup) {
        let Lookup { asker, keys, .. } = &lookup;
        if keys.iter().filter_map(|key| self.find(key, asker)).count() < lookup.at_least {
            return self.waiting.push(lookup);
        }
        let found = keys.iter().filter_map(|it| self.read(it, asker)).collect();
        self.answers.push_back((*asker, Answer::Found(found)));
    }

    fn read(&mut self, key: &str, asker: &Asker) -> Option<Published> {
        let at = self.find(key, asker)?;
        let entries = self.entries.get_mut(key)?;
        let entry = &entries[at];
        let found = Published {
            key: key.into(),
            value: entry.value.clone(),
            owner: Peer {
                job: entry.job.clone(),
                rank: Some(entry.owner.proc.rank),
            },
        };
        if entry.persistence == Persistence::FirstRead {
            self.stored -= entries.remove(at).cost(key);
            if entries.is_empty() {
                self.entries.remove(key);
            }
        }
        Some(found)
    }

    /// Removes the entries that `is_gone` picks, and says whether there were any.
    fn remove(&mut self, is_gone: impl Fn(&String, &Entry) -> bool) -> bool {
        let before = self.stored;
        self.entries.retain(|key, entries| {
            let gone = entries.extract_if(.., |entry| is_gone(key, entry));
            self.stored -= gone.map(|entry| entry.cost(key)).sum::<usize>();
            !entries.is_empty()
        });
        self.stored < before
    }

    pub(crate) fn handle_exit(&mut self, proc: Proc) {
        self.waiting.retain(|lookup| lookup.asker.proc != proc);
        self.remove(|_, entry| entry.persistence == Persistence::Rank && entry.owner.proc == proc);
    }

    pub(crate) fn handle_job_end(&mut self, job: JobId) {
        self.remove(|_, entry| {
            entry.persistence == Persistence::Job && entry.owner.proc.job == job
        });
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.waiting.iter().filter_map(|lookup| lookup.due).min()
    }

    /// The next answer to send. Call it until it has nothing, after every input and deadline.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<(Asker, Answer)> {
        self.answers.pop_front().or_else(|| {
            let is_late = |lookup: &Lookup| lookup.due.is_some_and(|due| due <= now);
            let late = self.waiting.iter().position(is_late)?;
            let asker = self.waiting.remove(late).asker;
            Some((asker, Answer::Refused(Refusal::Timeout)))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Rank `rank` of job `job`, on the node of its rank's number.
    fn asker(job: JobId, rank: u32) -> Asker {
        Asker {
            node: rank,
            id: 0,
            proc: Proc { job, rank },
        }
    }

    fn ask(names: &mut NameService, asker: Asker, request: Request) -> Vec<String> {
        let now = Instant::now();
        assert!(names.handle(now, asker, "job", request).is_none());
        let describe = |(_, answer)| match answer {
            Answer::Found(all) => all
                .iter()
                .map(|it| String::from_utf8_lossy(&it.value))
                .collect(),
            other => format!("{other:?}"),
        };
        std::iter::from_fn(|| names.poll(now))
            .map(describe)
            .collect()
    }

    fn publish(value: &str, data_range: DataRange, persistence: Persistence) -> Request {
        Request::Publish {
            entries: vec![("key".into(), value.into())],
            data_range,
            persistence,
        }
    }

    fn lookup(at_least: u32) -> Request {
        Request::Lookup {
            keys: vec!["key".into()],
            at_least,
            timeout: Some(Duration::from_secs(60)),
        }
    }

    #[test]
    fn a_value_is_seen_by_its_audience_for_its_lifetime() {
        let (names, owner) = (&mut NameService::default(), asker(0, 0));
        for (value, data_range, persistence) in [
            ("all", DataRange::All, Persistence::All),
            ("job", DataRange::Job, Persistence::Job),
            ("node", DataRange::Node, Persistence::Rank),
        ] {
            assert_eq!(
                ask(names, owner, publish(value, data_range, persistence)),
                ["Done"]
            );
            assert_eq!(
                ask(names, owner, publish(value, data_range, persistence)),
                ["Refused(Duplicate)"]
            );
        }
        let seen = |names: &mut NameService| {
            [(1, 0), (0, 1), (1, 1)]
                .map(|(job, rank)| ask(names, asker(job, rank), lookup(0)).concat())
        };
        assert_eq!(seen(names), ["node", "job", "all"]);
        names.handle_exit(owner.proc);
        assert_eq!(seen(names), ["all", "job", "all"]);
        names.handle_job_end(0);
        assert_eq!(seen(names), ["all"; 3]);
        let withdraw = || Request::Unpublish(vec!["key".into()]);
        assert_eq!(ask(names, asker(0, 1), withdraw()), ["Refused(NotFound)"]);
        assert_eq!(ask(names, owner, withdraw()), ["Done"]);
        assert_eq!((seen(names), names.stored), ([""; 3].map(String::from), 0));
    }

    #[test]
    fn lookups_wait_in_turn_until_their_time_is_up() {
        let names = &mut NameService::default();
        let once = |value| publish(value, DataRange::All, Persistence::FirstRead);
        for rank in 1..=4 {
            assert!(ask(names, asker(0, rank), lookup(1)).is_empty());
        }
        names.handle_exit(asker(0, 1).proc);
        assert_eq!(ask(names, asker(0, 0), once("a")), ["Done", "a"]);
        assert_eq!(ask(names, asker(0, 0), once("b")), ["Done", "b"]);
        let due = names.deadline().unwrap();
        assert_eq!(
            names.poll(due),
            Some((asker(0, 4), Answer::Refused(Refusal::Timeout)))
        );
        for value in ["c", "d"] {
            assert_eq!(ask(names, asker(0, 0), once(value)), ["Done"]);
        }
        assert_eq!(
            [0; 3].map(|_| ask(names, asker(0, 1), lookup(0)).concat()),
            ["c", "d", ""]
        );
    }
}
