//! Finds the fastest way to copy one peer's messages, by timing real ones. Nothing here reads a
//! clock.
//!
//! Each power of two has its own result. Every method gets a trial of two messages, and further
//! trials from time to time, since ranks move and loads change. The slower a method was, the later
//! its next trial comes, so that each loser costs about half a per cent.

use std::time::Duration;

use super::copy::Method;

/// The classes of size: 1 KiB, 2 KiB and so on, and all from 32 MiB on.
pub(super) const CLASSES: usize = 16;
/// Time is counted in the bytes that a class has moved, in units of this size.
const UNIT: usize = 1024;
/// The messages between two trials of a method that took twice the best time.
const PERIOD: f32 = 400.0;
const PERIODS: (f32, f32) = (64.0, 2048.0);
/// The first trials meet cold caches and page faults, so a period is at most so many times the age.
const GROWTH: u64 = 8;
/// Noise only ever adds time, so one trial raises a method's cost by no more than this factor.
const MOST_RISE: f32 = 1.3;

/// Messages from this size on take ten or so repeats to settle in the caches, which a trial does not
/// see. So the time of a sender that writes past the caches counts more, by the factor below.
const SETTLES_SLOWLY_FROM: usize = 1 << 20;
const STREAMING_HANDICAP: f32 = 1.25;

/// A class of sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class(u8);

impl Class {
    #[inline]
    pub(super) fn of(len: usize) -> Class {
        Class(((len / UNIT).max(1).ilog2() as u8).min(CLASSES as u8 - 1))
    }

    #[inline]
    pub(super) fn from_index(index: u8) -> Option<Class> {
        (usize::from(index) < CLASSES).then_some(Class(index))
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.into()
    }
}

/// How a message is to be copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Choice {
    pub(super) method: Method,
    /// Whether it is to be timed.
    pub(super) is_trial: bool,
}

impl Choice {
    /// Fresh shared memory reads as `Vector`, untimed.
    #[inline]
    pub(super) fn encode(self) -> u8 {
        (self.method as u8) << 1 | u8::from(self.is_trial)
    }

    #[inline]
    pub(super) fn decode(byte: u8) -> Choice {
        Choice {
            method: *Method::ALL
                .get(usize::from(byte >> 1))
                .unwrap_or(&Method::Vector),
            is_trial: byte & 1 == 1,
        }
    }
}

#[derive(Clone, Copy)]
struct Score {
    /// Seconds for a byte.
    cost: f32,
    /// The cost of a trial's first message, which also warms the caches for its second.
    first: Option<f32>,
    /// The age of the class at which its next trial is due.
    due: u64,
}

#[derive(Clone, Copy)]
struct Scores {
    methods: [Score; Method::ALL.len()],
    /// The units that the class has moved.
    age: u64,
    /// The age at which another trial falls due. Until then, only a trial changes the choice.
    next_due: u64,
}

pub(super) struct Tuner([Scores; CLASSES]);

impl Default for Tuner {
    fn default() -> Self {
        let untried = Score {
            cost: f32::INFINITY,
            first: None,
            due: 0,
        };
        Tuner(
            [Scores {
                methods: [untried; Method::ALL.len()],
                age: 0,
                next_due: 0,
            }; CLASSES],
        )
    }
}

impl Tuner {
    /// The first of these methods whose trial is due, or else the fastest.
    fn choose(&self, class: Class, allowed: impl Fn(Method) -> bool) -> Choice {
        let scores = &self.0[class.index()];
        let score = |method: Method| &scores.methods[method as usize];
        let mut best = Method::Vector;
        for method in Method::ALL.into_iter().filter(|&method| allowed(method)) {
            if score(method).due <= scores.age {
                return Choice {
                    method,
                    is_trial: true,
                };
            }
            if score(method).cost < score(best).cost {
                best = method;
            }
        }
        Choice {
            method: best,
            is_trial: false,
        }
    }

    /// The choice for a message that must pass through the pool.
    pub(super) fn for_pool(&self, class: Class) -> Choice {
        self.choose(class, |method| method.suits_pool(UNIT << class.0))
    }

    /// The choice for a message that the kernel could copy, too.
    pub(super) fn for_rendezvous(&self, class: Class) -> Choice {
        self.choose(class, |method| {
            method == Method::SingleCopy || method.suits_pool(UNIT << class.0)
        })
    }

    /// Counts `len` bytes of a message, and learns from their time if they were a trial. Returns
    /// whether the choice may have changed.
    #[inline]
    pub(super) fn record(
        &mut self,
        class: Class,
        method: Method,
        len: usize,
        took: Option<Duration>,
    ) -> bool {
        let scores = &mut self.0[class.index()];
        // A sender that runs ahead goes on with a trial that is over.
        let took = took.filter(|_| scores.methods[method as usize].due <= scores.age);
        scores.age += len.div_ceil(UNIT) as u64;
        match took {
            Some(took) => scores.learn(method, len, took),
            None if scores.age < scores.next_due => return false,
            None => {}
        }
        let coming = scores.methods.iter().map(|score| score.due);
        scores.next_due = (coming.filter(|&due| due > scores.age).min()).unwrap_or(u64::MAX);
        true
    }
}

impl Scores {
    fn learn(&mut self, method: Method, len: usize, took: Duration) {
        let score = &mut self.methods[method as usize];
        let mut cost = took.as_secs_f32() / len as f32;
        if len >= SETTLES_SLOWLY_FROM && matches!(method, Method::StreamIn | Method::StreamBoth) {
            cost *= STREAMING_HANDICAP;
        }
        let Some(first) = score.first.take() else {
            return score.first = Some(cost);
        };
        let cost = cost
            .min(first)
            .min(score.cost * MOST_RISE)
            .max(f32::MIN_POSITIVE);
        score.cost = cost;
        let best = (self.methods.iter().map(|score| score.cost)).fold(cost, f32::min);
        let messages = (PERIOD * (cost / best - 1.0)).clamp(PERIODS.0, PERIODS.1);
        let period = len.div_ceil(UNIT) as u64 * messages as u64;
        self.methods[method as usize].due = self.age + period.min(self.age * GROWTH);
    }
}

#[cfg(test)]
#[test]
fn it_follows_the_fastest_method_through_noise_and_change() {
    const LEN: usize = 1 << 20;
    let (mut tuner, class, mut rng) = (
        Tuner::default(),
        Class::of(LEN),
        fastrand::Rng::with_seed(1),
    );
    for fastest in [Method::SingleCopy, Method::Vector, Method::Memcpy] {
        let mut wrong = 0;
        for nth in 0..6000 {
            let Choice { method, is_trial } = tuner.for_rendezvous(class);
            let noise = if rng.u8(..10) == 0 { 50 } else { 1 };
            let micros = noise * if method == fastest { 50 } else { 100 };
            tuner.record(
                class,
                method,
                LEN,
                is_trial.then_some(Duration::from_micros(micros)),
            );
            wrong += usize::from(method != fastest && nth >= 2000);
        }
        // There are up to five losers, which each get two messages in about 400.
        assert!(
            (10..200).contains(&wrong),
            "{wrong} messages missed {fastest:?}"
        );
        assert_ne!(tuner.for_pool(class).method, Method::SingleCopy);
    }
}

/// Sends messages of one size, and counts how many of those after the first thousand use `wanted`.
#[cfg(test)]
fn uses_of(wanted: Method, micros: impl Fn(Method) -> u64) -> usize {
    const LEN: usize = 4 << 20;
    let (mut tuner, class) = (Tuner::default(), Class::of(LEN));
    // As in a mailbox, the choice is renewed only when the tuner says that it may have changed.
    let mut choice = Choice::decode(0);
    let methods = std::iter::repeat_with(|| {
        let Choice { method, is_trial } = choice;
        let took = is_trial.then(|| Duration::from_micros(micros(method)));
        if tuner.record(class, method, LEN, took) {
            choice = tuner.for_pool(class);
        }
        assert_eq!(choice, tuner.for_pool(class));
        method
    });
    let later = methods.skip(1000).take(1000);
    later.filter(|&method| method == wanted).count()
}

#[cfg(test)]
#[test]
fn a_streaming_sender_must_win_clearly() {
    let streaming_takes = |micros| {
        move |method| match method {
            Method::StreamIn => micros,
            Method::Vector => 100,
            _ => 300,
        }
    };
    assert!(uses_of(Method::Vector, streaming_takes(90)) > 900);
    assert!(uses_of(Method::StreamIn, streaming_takes(50)) > 900);
}
