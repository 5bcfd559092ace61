//! Gets a link for an agent whose login passes output but no input, as `kubectl exec` does.
//!
//! The agent listens on a TCP port, and prints its addresses and a secret of its own making. The
//! login carries them to the parent, which calls. So the secret is in no argument list.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use super::host_inventory::addresses;
use crate::PortRange;
use crate::sys::cannot;
use crate::sys::poll::Wait;
use crate::wire::invocation::{ADDRESS, SECRET};
use crate::wire::link::Link;
use crate::wire::secret::Secret;
use crate::wire::tcp_listener::SecretListener;

/// Returns the link to the parent, unless that has not called by the deadline.
pub(super) fn await_parent(
    deadline: Option<Instant>,
    ports: &PortRange,
) -> io::Result<Option<Link>> {
    let ips = own_ips();
    let any: IpAddr = match ips.first() {
        Some(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    let secret = Secret::new()?;
    let mut listener = SecretListener::open(any, ports, &secret)
        .map_err(|error| cannot("listen for its parent", error))?;
    let port = listener.address()?.port();
    let mut lines = String::from("\n");
    for ip in ips.into_iter().filter(|ip| ip.is_ipv4() == any.is_ipv4()) {
        lines += &format!("{ADDRESS}{}\n", SocketAddr::new(ip, port));
    }
    lines += &format!("{SECRET}{}\n", secret.to_text());
    io::stdout().write_all(lines.as_bytes())?;
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        let mut wait = Wait::new();
        listener.watch(&mut wait, false);
        wait.hung_up(io::stdout(), true);
        wait.until(deadline);
        if wait.run().any(|login_ended| login_ended) {
            break;
        }
        if let Some(link) = listener.admit().pop() {
            return Ok(Some(link));
        }
    }
    Ok(None)
}

/// Returns this host's addresses. The one at which sshd was reached comes first.
fn own_ips() -> Vec<IpAddr> {
    let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let reached: Option<IpAddr> = connection.split(' ').nth(2).and_then(|it| it.parse().ok());
    let mut ips: Vec<_> = addresses().into_iter().map(|it| it.ip).collect();
    if ips.iter().any(|ip| !ip.is_loopback()) {
        ips.retain(|ip| !ip.is_loopback());
    }
    ips.sort_by_key(|&ip| (Some(ip) != reached, ip.is_ipv6()));
    ips
}
