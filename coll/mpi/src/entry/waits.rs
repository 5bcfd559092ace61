//! The other calls in which a rank can wait. They go to the MPI as they came, and are exported only
//! so that `--mpi-profile` can time them.
//!
//! Each parameter is an integer or a pointer, and so travels in one word whatever its type.

use super::*;
use crate::host::{ERR_COUNT, Host};

/// Functions that are passed on. A list of counts after the parameters adds MPI 4's spelling, in
/// which those are large.
macro_rules! passed_on {
    ($polls:literal: $($module:ident = $name:literal $parameters:tt $($counts:ident)*;)*) => {$(
        passed_on!(@ $polls $module $name $parameters $($counts)*);
    )*};
    (@ $polls:literal $module:ident $name:literal ($($argument:ident)*) $($($count:ident)+)?) => {
        mod $module {
            use super::*;

            export!($name, None, $polls, ($($argument: usize),*) {
                // SAFETY: the program's own call.
                unsafe { host($($argument),*) }
            });

            passed_on!(@large $name ($($argument)*) $($($count)+)?);
        }
    };
    (@large $name:literal $parameters:tt) => {};
    (@large $name:literal ($($argument:ident)*) $($count:ident)+) => {
        mod large {
            use super::*;

            export!(concat!($name, "_c"), Some(narrowed as *mut c_void), ($($argument: usize),*) {
                // SAFETY: the program's own call.
                unsafe { host($($argument),*) }
            });

            /// Programs such as mpi4py use this spelling if the process has it, as it now does.
            unsafe extern "C-unwind" fn narrowed($($argument: usize),*) -> c_int {
                match [$($count),+].into_iter().all(|count| c_int::try_from(count as isize).is_ok()) {
                    // SAFETY: the program's own call, with the same counts in ints.
                    true => unsafe { super::host($($argument),*) },
                    false => refuse_count(),
                }
            }
        }
    };
}

/// Not all of these calls have a communicator, so the error goes to the handler of the world's.
fn refuse_count() -> c_int {
    Host::get().map_or(ERR_COUNT, |host| host.raise(host.world, ERR_COUNT))
}

passed_on! { false:
    send = "Send"(buffer count datatype to tag comm) count;
    ssend = "Ssend"(buffer count datatype to tag comm) count;
    rsend = "Rsend"(buffer count datatype to tag comm) count;
    recv = "Recv"(buffer count datatype from tag comm status) count;
    mrecv = "Mrecv"(buffer count datatype message status) count;
    sendrecv = "Sendrecv"(sendbuf sendcount sendtype to sendtag recvbuf recvcount recvtype from recvtag comm status) sendcount recvcount;
    sendrecv_replace = "Sendrecv_replace"(buffer count datatype to sendtag from recvtag comm status) count;
    probe = "Probe"(from tag comm status);
    mprobe = "Mprobe"(from tag comm message status);
    wait = "Wait"(request status);
    waitall = "Waitall"(count requests statuses);
    waitany = "Waitany"(count requests index status);
    waitsome = "Waitsome"(count requests done indices statuses);
    buffer_detach = "Buffer_detach"(buffer size);

    alltoallw = "Alltoallw"(sendbuf sendcounts sdispls sendtypes recvbuf recvcounts rdispls recvtypes comm);
    neighbor_allgather = "Neighbor_allgather"(sendbuf sendcount sendtype recvbuf recvcount recvtype comm) sendcount recvcount;
    neighbor_allgatherv = "Neighbor_allgatherv"(sendbuf sendcount sendtype recvbuf recvcounts rdispls recvtype comm);
    neighbor_alltoall = "Neighbor_alltoall"(sendbuf sendcount sendtype recvbuf recvcount recvtype comm) sendcount recvcount;
    neighbor_alltoallv = "Neighbor_alltoallv"(sendbuf sendcounts sdispls sendtype recvbuf recvcounts rdispls recvtype comm);
    neighbor_alltoallw = "Neighbor_alltoallw"(sendbuf sendcounts sdispls sendtypes recvbuf recvcounts rdispls recvtypes comm);

    comm_dup = "Comm_dup"(comm made);
    comm_dup_with_info = "Comm_dup_with_info"(comm info made);
    comm_create = "Comm_create"(comm group made);
    comm_create_group = "Comm_create_group"(comm group tag made);
    comm_split = "Comm_split"(comm colour key made);
    comm_split_type = "Comm_split_type"(comm kind key info made);
    cart_create = "Cart_create"(comm count sizes periods reorder made);
    cart_sub = "Cart_sub"(comm kept made);
    graph_create = "Graph_create"(comm count ends edges reorder made);
    dist_graph_create = "Dist_graph_create"(comm count sources degrees targets weights info reorder made);
    dist_graph_create_adjacent = "Dist_graph_create_adjacent"(comm incoming sources in_weights outgoing targets out_weights info reorder made);
    intercomm_create = "Intercomm_create"(comm leader bridge other_leader tag made);
    intercomm_merge = "Intercomm_merge"(comm high made);
    comm_disconnect = "Comm_disconnect"(comm);

    win_create = "Win_create"(base size unit info comm window) unit;
    win_allocate = "Win_allocate"(size unit info comm base window) unit;
    win_allocate_shared = "Win_allocate_shared"(size unit info comm base window) unit;
    win_create_dynamic = "Win_create_dynamic"(info comm window);
    win_free = "Win_free"(window);
    win_fence = "Win_fence"(assertions window);
    win_start = "Win_start"(group assertions window);
    win_complete = "Win_complete"(window);
    win_wait = "Win_wait"(window);
    win_lock = "Win_lock"(kind rank assertions window);
    win_lock_all = "Win_lock_all"(assertions window);
    win_unlock = "Win_unlock"(rank window);
    win_unlock_all = "Win_unlock_all"(window);
    win_flush = "Win_flush"(rank window);
    win_flush_all = "Win_flush_all"(window);
    win_flush_local = "Win_flush_local"(rank window);
    win_flush_local_all = "Win_flush_local_all"(window);

    file_open = "File_open"(comm name mode info file);
    file_close = "File_close"(file);
    file_sync = "File_sync"(file);
    file_set_size = "File_set_size"(file size);
    file_set_view = "File_set_view"(file offset element layout representation info);
    file_read_all = "File_read_all"(file buffer count datatype status) count;
    file_read_at_all = "File_read_at_all"(file offset buffer count datatype status) count;
    file_read_ordered = "File_read_ordered"(file buffer count datatype status) count;
    file_write_ordered = "File_write_ordered"(file buffer count datatype status) count;
    file_write_all = "File_write_all"(file buffer count datatype status) count;
    file_write_at_all = "File_write_at_all"(file offset buffer count datatype status) count;
}

passed_on! { true:
    iprobe = "Iprobe"(from tag comm found status);
    improbe = "Improbe"(from tag comm found message status);
    test = "Test"(request done status);
    testall = "Testall"(count requests done statuses);
    testany = "Testany"(count requests index done status);
    testsome = "Testsome"(count requests done indices statuses);
    request_get_status = "Request_get_status"(request done status);
    win_test = "Win_test"(window done);
}
