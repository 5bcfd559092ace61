//! The transport's settings.

use super::Setting;

macro_rules! table {
    ($($constant:ident $aliases:tt = $default:literal, $help:literal;)*) => {
        $(pub(crate) const $constant: Setting = Setting {
            name: concat!("PRUN_", stringify!($constant)),
            aliases: &$aliases,
            default: $default,
            help: $help,
        };)*

        /// Every setting of the transport.
        pub const SETTINGS: &[Setting] = &[$($constant),*];
    };
}

table! {
    TLS ["UCX_TLS"] = "all",
        "The lanes to use, of self, sm, cma and tcp; a leading ^ excludes them instead.";
    NET_DEVICES ["UCX_NET_DEVICES"] = "all",
        "The network devices to use, all of which must exist; a leading ^ excludes them instead.";
    TCP_INTERFACES ["OMPI_MCA_btl_tcp_if_include"] = "",
        "The interfaces or subnets that TCP may use, one of which must exist; prun --iface sets it.";
    TCP_EXCLUDE ["OMPI_MCA_btl_tcp_if_exclude"] = "",
        "The interfaces or subnets that TCP leaves alone unless they are asked for.";
    RAILS ["UCX_MAX_RNDV_RAILS"] = "2",
        "The most interfaces that one large message is spread over.";
    RNDV_THRESH ["UCX_RNDV_THRESH"] = "auto",
        "The size from which a message waits for its receive: a size, auto, inf, or intra:SIZE,inter:SIZE.";
    ZCOPY_THRESH ["UCX_ZCOPY_THRESH"] = "auto",
        "The size from which a neighbour reads a message from the sender's process; auto does so when the sender is busy, or that has proved faster.";
    UNEXPECTED_LIMIT [] = "auto",
        "The memory for one peer's messages that come before their receives; auto shares out 4M, with at least 32K each.";
    WAIT [] = "auto",
        "How to wait: spin, yield, or auto, which yields at once only where ranks share a core.";
    SLEEP_AFTER [] = "20ms",
        "How long a rank waits with nothing happening before it sleeps.";
    PEER_TIMEOUT [] = "60s",
        "How long a peer's host may leave packets unanswered before the peer counts as cut off.";
    PRECONNECT ["OMPI_MCA_oshmem_preconnect_all", "OMPI_MCA_shmem_preconnect_all"] = "no",
        "Whether to make all connections when joining, and not on first use.";
    HEAP_SIZE ["SHMEM_SYMMETRIC_SIZE", "SHMEM_SYMMETRIC_HEAP_SIZE"] = "256M",
        "The size of each rank's symmetric heap.";
    HEAP_PREMAP ["OMPI_MCA_shmalloc_use_modex"] = "no",
        "Whether to open all peers' heaps at the start, and not on first use.";
    LOG_LEVEL ["UCX_LOG_LEVEL"] = "warn",
        "What to write to stderr: error, warn, info (which shows each peer's lane) or debug.";
    STATS_DEST ["UCX_STATS_DEST"] = "",
        "Where to report counters: stdout, stderr or file:PATH, with %h host, %p process, %r rank, %c CPU, %t time, %e program.";
    STATS_TRIGGER ["UCX_STATS_TRIGGER"] = "exit",
        "When to report them: exit, timer:SECONDS or signal:NAME.";
}
