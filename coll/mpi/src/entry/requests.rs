//! The non-blocking and persistent collectives, and the calls that start and free the latter.

use super::*;
use crate::{nonblocking, persistent};

/// One spelling of a collective that gives a request. `$take` may leave it to the host.
macro_rules! request_spelling {
    ($name:expr, $kind:ident, $count:ty, $otherwise:expr, $take:path, ($($argument:ident)*) $($info:ident)?) => {
        #[inline(always)]
        fn describe($($argument: parameter!($argument, $count)),*) -> Call {
            let mut call = Call::new(Kind::$kind, size_of::<$count>() == 8);
            $(call.$argument = $argument.into();)*
            call
        }

        #[inline(never)]
        unsafe extern "C-unwind" fn serve($($argument: parameter!($argument, $count),)* $($info: usize,)? request: *mut usize) -> c_int {
            // SAFETY: the program's own call.
            unsafe {
                $take(&describe($($argument),*), request)
                    .unwrap_or_else(|| host($($argument,)* $($info,)? request))
            }
        }

        export!($name, $otherwise, ($($argument: parameter!($argument, $count),)* $($info: usize,)? request: *mut usize) {
            // SAFETY: the program's own call.
            unsafe {
                match nonblocking::surely_passes(&describe($($argument),*)) {
                    true => host($($argument,)* $($info,)? request),
                    false => serve($($argument,)* $($info,)? request),
                }
            }
        });
    };
}

/// Both spellings, since one rank's may match another's other.
macro_rules! request_spellings {
    ($name:expr, $kind:ident, $otherwise:expr, $take:path, ($($argument:ident)*) $($info:ident)?) => {
        use super::*;

        request_spelling!($name, $kind, c_int, $otherwise, $take, ($($argument)*) $($info)?);

        mod large {
            use super::*;

            request_spelling!(concat!($name, "_c"), $kind, i64, Some(narrowed as *mut c_void), $take, ($($argument)*) $($info)?);

            unsafe extern "C-unwind" fn narrowed($($argument: parameter!($argument, i64),)* $($info: usize,)? request: *mut usize) -> c_int {
                let call = describe($($argument),*);
                // SAFETY: the program's own call, with the same counts in ints.
                unsafe { narrow::pass_on(call, &|call| super::host($(call.$argument as _,)* $($info,)? request)) }
            }
        }
    };
}

/// Open MPI 4's function for a persistent collective. Programs such as mpi4py use the standard's
/// name if the process has it, as it now does.
macro_rules! extension {
    ($name:literal) => {
        Name(concat!("PMPIX_", $name, "\0")).address()
    };
}

macro_rules! collectives_with_requests {
    ($($module:ident = $started:literal, $persistent:literal, $kind:ident $arguments:tt;)*) => {$(
        #[allow(clippy::useless_conversion, clippy::unnecessary_cast, reason = "only counts need it")]
        #[allow(clippy::too_many_arguments, reason = "they are MPI's")]
        mod $module {
            use super::*;

            mod started {
                request_spellings!($started, $kind, None, nonblocking::start, $arguments);
            }
            mod kept {
                request_spellings!($persistent, $kind, extension!($persistent), persistent::init, $arguments info);
            }
        }
    )*};
}

// Gather, scatter and exscan are left out, since some hosts' forms beat ours where the blocking call
// is taken. So are the calls with a count for each rank, of which few blocking ones are taken.
collectives_with_requests! {
    bcast = "Ibcast", "Bcast_init", Bcast(recvbuf recvcount recvtype root comm);
    reduce = "Ireduce", "Reduce_init", Reduce(sendbuf recvbuf recvcount recvtype op root comm);
    allreduce = "Iallreduce", "Allreduce_init", Allreduce(sendbuf recvbuf recvcount recvtype op comm);
    allgather = "Iallgather", "Allgather_init", Allgather(sendbuf sendcount sendtype recvbuf recvcount recvtype comm);
    alltoall = "Ialltoall", "Alltoall_init", Alltoall(sendbuf sendcount sendtype recvbuf recvcount recvtype comm);
    reduce_scatter_block = "Ireduce_scatter_block", "Reduce_scatter_block_init", ReduceScatter(sendbuf recvbuf recvcount recvtype op comm);
    scan = "Iscan", "Scan_init", Scan(sendbuf recvbuf recvcount recvtype op comm);
}

mod ibarrier {
    use super::*;
    request_spelling!("Ibarrier", Barrier, c_int, None, nonblocking::start, (comm));
}

mod barrier_init {
    use super::*;
    request_spelling!("Barrier_init", Barrier, c_int, extension!("Barrier_init"), persistent::init, (comm) info);
}

mod start_one {
    use super::*;
    export!("Start", None, (request: *mut usize) {
        // SAFETY: the program's own call.
        unsafe {
            match persistent::exist() {
                false => host(request),
                true => persistent::start(1, request, move || host(request)),
            }
        }
    });
}

mod start_all {
    use super::*;
    export!("Startall", None, (count: c_int, requests: *mut usize) {
        // SAFETY: the program's own call.
        unsafe {
            match persistent::exist() {
                false => host(count, requests),
                true => persistent::start(count, requests, move || host(count, requests)),
            }
        }
    });
}

mod request_free {
    use super::*;
    export!("Request_free", None, (request: *mut usize) {
        // SAFETY: the program's own call.
        unsafe {
            if persistent::exist() {
                persistent::forget(request);
            }
            host(request)
        }
    });
}
