//! Collectives on pointers, for bindings to other languages. Buffers may be CUDA device memory.

use super::cuda::Staging;
use crate::engine::{Memory, Task};
use crate::plan::CollArgs;
use crate::{Collective, Datatype, Element, Error, Result, Team};

/// A collective's input and output. Lengths count elements.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    pub(super) datatype: Datatype,
    pub(super) input: *const u8,
    pub(super) input_len: usize,
    pub(super) output: *mut u8,
    pub(super) output_len: usize,
    pub(super) in_place: bool,
    /// Whether the elements have padding, if their Rust type is known.
    pub(super) has_padding: Option<bool>,
}

impl Buffers {
    /// Two buffers that do not overlap.
    #[inline]
    pub fn new(
        datatype: Datatype,
        input: *const u8,
        input_len: usize,
        output: *mut u8,
        output_len: usize,
    ) -> Self {
        Self {
            datatype,
            input,
            input_len,
            output,
            output_len,
            in_place: false,
            has_padding: None,
        }
    }

    /// One buffer as input and output. It is only read where the collective gives no result.
    #[inline]
    pub fn in_place(datatype: Datatype, data: *mut u8, len: usize) -> Self {
        Self {
            in_place: true,
            ..Self::new(datatype, std::ptr::null(), 0, data, len)
        }
    }

    #[inline]
    pub(super) fn of<T: Element>(input: &[T], output: &mut [T]) -> Self {
        Self::new(
            T::DATATYPE,
            input.as_ptr().cast(),
            input.len(),
            output.as_mut_ptr().cast(),
            output.len(),
        )
        .holding::<T>()
    }

    #[inline]
    pub(super) fn of_one<T: Element>(data: &mut [T]) -> Self {
        Self::in_place(T::DATATYPE, data.as_mut_ptr().cast(), data.len()).holding::<T>()
    }

    #[inline]
    pub(super) fn holding<T: Element>(self) -> Self {
        Self {
            has_padding: Some(T::HAS_PADDING),
            ..self
        }
    }
}

/// Runs a collective to its end.
///
/// # Safety
/// The buffers that this rank's part uses are valid, and nothing else touches them meanwhile.
#[inline]
pub unsafe fn run(team: &Team, collective: &Collective, buffers: &Buffers) -> Result<()> {
    let output = (buffers.output.cast_const(), buffers.output_len);
    if team.0.info.config.gpu && Staging::is_needed([(buffers.input, buffers.input_len), output]) {
        let mut request = Request::new(team, collective, buffers)?;
        // SAFETY: the caller's promise covers the wait.
        return unsafe { request.post() }.and_then(|()| request.wait());
    }
    // SAFETY: the caller's promise, and the buffers are not on a device.
    unsafe { run_on_host(team, collective, buffers) }
}

/// # Safety
/// As for `run`, and the buffers are host memory.
pub(super) unsafe fn run_on_host(
    team: &Team,
    collective: &Collective,
    buffers: &Buffers,
) -> Result<()> {
    let (engine, signature) = (&team.0, collective.signature(buffers));
    if let Some(cached) = signature.and_then(|signature| engine.cached_task(&signature))
        && collective.repeats(&cached.task)
    {
        let memory = Memory {
            input: buffers.input,
            output: buffers.output,
            lens: cached.task.memory.lens,
        };
        check_pointers(&cached.task.args, &memory)?;
        // SAFETY: the caller's promise; equal signatures mean equal lengths.
        return unsafe { engine.run_cached(&cached, &memory) };
    }
    let task = collective.resolve(&engine.info, buffers)?;
    check_pointers(&task.args, &task.memory)?;
    // SAFETY: the caller's promise.
    unsafe { engine.run(task, signature) }
}

/// Whether the team's calls take the memory at this address for a device's, and so stage it.
#[doc(hidden)] // For Python, whose arrays say where they are.
pub fn is_staged(team: &Team, address: *const u8) -> bool {
    team.0.info.config.gpu && Staging::is_needed([(address, 1), (address, 0)])
}

/// Copies `len` bytes between two buffers that are apart, either of which may be on a device.
///
/// # Safety
/// Both hold `len` bytes, and nothing else touches them meanwhile.
#[doc(hidden)] // For the layer for MPI programs, which packs buffers.
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { super::cuda::copy(to, from, len) }
}

/// Catches what slices rule out. Uneven blocks may interleave with the other buffer.
#[inline(always)]
fn check_pointers(args: &CollArgs, memory: &Memory) -> Result<()> {
    let (input, output, lens) = (memory.input.addr(), memory.output.addr(), memory.lens);
    let solid = args.sent.is_none() && args.received.is_none() && lens[0] > 0 && lens[1] > 0;
    let fault = match () {
        () if input == 0 && lens[0] > 0 => "the input is null",
        () if output == 0 && lens[1] > 0 => "the output is null",
        () if solid
            && (input.wrapping_sub(output) < lens[1] || output.wrapping_sub(input) < lens[0]) =>
        {
            "the input and the output overlap; make the call in place"
        }
        () => return Ok(()),
    };
    Err(Error::argument(format!("{}: {fault}", args.kind)))
}

/// A collective that can be posted any number of times. Dropping it in flight waits for it.
pub struct Request {
    team: Team,
    task: Task,
    staging: Option<Staging>,
    ticket: Option<u64>,
}

impl Request {
    /// Checks the call and notes where its buffers are; nothing is read yet.
    pub fn new(team: &Team, collective: &Collective, buffers: &Buffers) -> Result<Self> {
        let mut request = Self::on_host(team, collective, buffers)?;
        check_pointers(&request.task.args, &request.task.memory)?;
        if team.0.info.config.gpu {
            request.staging = Staging::redirect(&mut request.task, team.rank());
        }
        Ok(request)
    }

    pub(super) fn on_host(team: &Team, collective: &Collective, buffers: &Buffers) -> Result<Self> {
        let task = collective.resolve(&team.0.info, buffers)?;
        Ok(Self {
            team: team.clone(),
            task,
            staging: None,
            ticket: None,
        })
    }

    /// Starts the collective.
    ///
    /// # Safety
    /// The buffers are valid, and nothing else touches them while the request is in flight.
    pub unsafe fn post(&mut self) -> Result<()> {
        if self.is_in_flight() {
            return Err(Error::argument("the request is already in flight"));
        }
        if let Some(staging) = &mut self.staging {
            // SAFETY: the caller's promise.
            unsafe { staging.load() }.map_err(|error| self.team.0.abort(error))?;
        }
        // SAFETY: the caller's promise; the staging buffers live until the ticket is settled.
        self.ticket = Some(unsafe { self.team.0.post(self.task.clone()) }?);
        Ok(())
    }

    /// Whether it was posted, and neither `test` nor `wait` has seen it end.
    pub fn is_in_flight(&self) -> bool {
        self.ticket.is_some()
    }

    /// Makes progress, and says whether the collective has ended.
    pub fn test(&mut self) -> Result<bool> {
        let Some(ticket) = self.ticket else {
            return Ok(true);
        };
        let tested = self.team.0.test(ticket);
        self.conclude(ticket).and(tested)
    }

    /// Advances this team alone, and says whether it has moved. The caller makes the worker
    /// progress, and passes `request_wake` before it sleeps.
    ///
    /// From then on only its own steps and tests advance the request, and the thread that posted it
    /// keeps no reference to the team. So threads that share the team under a lock may take turns.
    #[doc(hidden)] // For PyTorch, where a progress thread takes over from the caller.
    pub fn step(&mut self, request_wake: bool) -> Result<bool> {
        let Some(ticket) = self.ticket else {
            return Ok(false);
        };
        let stepped = self.team.0.step(request_wake);
        self.conclude(ticket).and(stepped)
    }

    /// Blocks until the collective has ended.
    pub fn wait(&mut self) -> Result<()> {
        let Some(ticket) = self.ticket else {
            return Ok(());
        };
        let waited = self.team.0.wait(ticket);
        self.conclude(ticket).and(waited)
    }

    fn conclude(&mut self, ticket: u64) -> Result<()> {
        let Some(outcome) = self.team.0.outcome(ticket) else {
            return Ok(());
        };
        self.ticket = None;
        outcome?;
        match &mut self.staging {
            // SAFETY: `post`'s caller keeps the buffers until now.
            Some(staging) => unsafe { staging.store() },
            None => Ok(()),
        }
    }

    /// Ends the flight of a request that is being dropped. A panicking rank must not wait for the
    /// others, which may be waiting for it elsewhere.
    pub(super) fn settle(&mut self) {
        if self.is_in_flight() && std::thread::panicking() {
            self.team
                .0
                .abort(Error::other(format!("rank {} panicked", self.team.rank())));
        }
        // The failure stays with the team, and its next collective reports it.
        let _ = self.wait();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let staging = self.is_in_flight().then(|| {
            self.settle();
            self.staging.take()
        });
        if self.is_in_flight() {
            std::mem::forget(staging);
        }
    }
}
