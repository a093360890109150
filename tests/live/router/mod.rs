//! `router`, on veths in namespaces of the tests' own.

mod frames;
mod hosts;
mod interfaces;
mod links;
mod threads;

use crate::netns::{Netns, Router};

/// A router's namespace, whose `in0` leads to `eth0` of the first host and `out0` to the second's.
struct Bed {
    router: Netns,
    hosts: [Netns; 2],
}

impl Bed {
    /// The veths have these `options`. The hosts have no addresses, and so are silent.
    fn bare(options: [&str; 2], ipv6: bool) -> Self {
        let bed = Self { router: Netns::new(false), hosts: [(); 2].map(|()| Netns::new(ipv6)) };
        for (n, port) in ["in0", "out0"].into_iter().enumerate() {
            bed.router.join(port, &bed.hosts[n], "eth0", options[n]);
            bed.router.run(&format!("ip link set {port} address 02:00:00:00:0{n}:01"));
        }
        bed
    }

    /// Host n has 198.18.n.2 and 2001:2:n::2, and finishes its own checksums.
    fn with_hosts(options: [&str; 2]) -> Self {
        let bed = Self::bare(options, true);
        for (n, host) in bed.hosts.iter().enumerate() {
            host.run(&format!(
                "ethtool -K eth0 tx off; ip address add 198.18.{n}.2/24 dev eth0; \
                 ip address add 2001:2:{n}::2/64 dev eth0 nodad; \
                 ip route add 198.18.0.0/15 via 198.18.{n}.1; ip route add 2001:2::/32 via 2001:2:{n}::1"
            ));
        }
        bed
    }

    /// A router file with these further keys at the top and on `out0`.
    fn config(backend: &str, top: &str, out0: &str) -> String {
        format!(
            "backend = '{backend}'\n{top}\n\
             [[port]]\ninterface = 'in0'\naddress = ['198.18.0.1/24', '2001:2::1/64']\n\
             [[port]]\ninterface = 'out0'\naddress = ['198.18.1.1/24', '2001:2:1::1/64']\n{out0}"
        )
    }

    #[track_caller]
    fn start(&self, backend: &str, top: &str) -> Router {
        self.router.router(&Self::config(backend, top, ""))
    }
}
