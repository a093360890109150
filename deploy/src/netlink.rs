//! Carries out a blueprint in the calling thread's network namespace.

use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use rtnetlink::packet_route::address::AddressHeaderFlags;
use rtnetlink::packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, State};
use rtnetlink::packet_route::neighbour::NeighbourState;
use rtnetlink::{Handle, LinkMessageBuilder, LinkUnspec, RouteMessageBuilder};
use xorfabric_proto::NodeId;

use crate::blueprint::{Blueprint, HOST_INTERFACE, Interface, Version};
use crate::{during, ethtool};

const LOOPBACK: u32 = 1;
/// The feature by which the kernel segments packets itself, just before the interface.
const GENERIC_SEGMENTATION: &str = "tx-generic-segmentation";
/// The offloads that an adapter can do for its host. The kernel does all others itself, for tunnels and SCTP.
const OFFLOADS: [&str; 5] = [
    "tx-checksum-ip-generic",
    "tx-tcp-segmentation",
    "tx-tcp-ecn-segmentation",
    "tx-tcp6-segmentation",
    "tx-udp-segmentation",
];
/// Despite its name, this setting governs TCP over IPv6 too.
const TCP_ECN: &str = "ipv4/tcp_ecn";
const CARRIER_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs `work` with a netlink connection to the calling thread's namespace.
pub(crate) fn connected<T>(
    work: impl AsyncFnOnce(Handle) -> Result<T, rtnetlink::Error>,
) -> io::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        work(handle).await.map_err(|error| match error {
            rtnetlink::Error::NetlinkError(message) => message.to_io(),
            other => io::Error::other(other),
        })
    })
}

fn describe<T>(link: LinkMessageBuilder<T>, interface: &Interface) -> LinkMessageBuilder<T> {
    let link = link.name(&interface.name).index(interface.index).mtu(interface.mtu);
    // One socket takes all of an interface's frames only if the interface has one queue.
    let link = link.append_extra_attribute(LinkAttribute::NumTxQueues(1));
    let link = link.append_extra_attribute(LinkAttribute::NumRxQueues(1));
    match interface.mac {
        Some(mac) => link.address(mac.to_vec()),
        None => link,
    }
}

/// Makes the veths. `namespace_of` returns a descriptor of another node's namespace.
pub(crate) fn add_veths(
    blueprint: &Blueprint,
    namespace_of: impl Fn(NodeId) -> RawFd,
) -> io::Result<()> {
    connected(async |handle| {
        for [near, far] in &blueprint.veths {
            let far = describe(LinkMessageBuilder::<LinkUnspec>::new(), far)
                .setns_by_fd(namespace_of(far.node));
            let near = describe(
                LinkMessageBuilder::<LinkUnspec>::new_with_info_kind(InfoKind::Veth),
                near,
            );
            let veth = near.set_info_data(InfoData::Veth(InfoVeth::Peer(far.build())));
            handle.link().add(veth.build()).execute().await?;
        }
        Ok(())
    })
    .map_err(during("make a veth"))
}

/// Sets a setting under `/proc/sys/net` to `value`, unless it has that value already.
fn set(setting: &str, value: u8) -> io::Result<()> {
    let (path, value) = (format!("/proc/sys/net/{setting}"), value.to_string());
    match std::fs::read_to_string(&path) {
        Ok(old) if old.trim() == value => Ok(()),
        _ => std::fs::write(&path, value).map_err(during(format!("set {path}"))),
    }
}

/// Returns whether TCP in the calling thread's network namespace asks for ECN when it connects.
pub fn asks_for_tcp_ecn() -> io::Result<bool> {
    let value = std::fs::read_to_string(format!("/proc/sys/net/{TCP_ECN}"))?;
    // 3 and 4 are the modes of Accurate ECN that ask.
    Ok(matches!(value.trim(), "1" | "3" | "4"))
}

/// Sets up the interfaces, and brings them up.
pub(crate) fn configure(blueprint: &Blueprint) -> io::Result<()> {
    // A router's kernel has no part in the fabric, and its IPv6 chatter would show up as drops. That
    // is harmless, though, where /proc/sys is read-only.
    let has_ipv6 = blueprint.host.as_ref().is_some_and(|host| host.versions.len() > 1);
    let _ = set("ipv6/conf/all/disable_ipv6", (!has_ipv6).into());
    if let Some(host) = &blueprint.host {
        // A veth leaves all these offloads to its peer, which for us is a socket.
        let is_offload = |name: &str| {
            name.starts_with("tx-checksum")
                || name.contains("segmentation")
                || name == "tx-gso-list"
        };
        let is_kept =
            |name: &str| name == GENERIC_SEGMENTATION || host.offload && OFFLOADS.contains(&name);
        ethtool::switch_off(HOST_INTERFACE, |name| is_offload(name) && !is_kept(name))
            .map_err(during("switch off a host's offloads"))?;
        set("ipv4/ip_default_ttl", host.ttl)?;
        if host.tcp_ecn {
            set(TCP_ECN, 1)?;
        }
        if has_ipv6 {
            set(&format!("ipv6/conf/{HOST_INTERFACE}/hop_limit"), host.ttl)?;
            // With no link-local address a host does not search for routers, and with a short
            // interval it is soon done announcing its groups. It would otherwise wake an idle engine for minutes.
            for (setting, value) in
                [("addr_gen_mode", 1), ("mldv2_unsolicited_report_interval", 10)]
            {
                let _ = set(&format!("ipv6/conf/{HOST_INTERFACE}/{setting}"), value);
            }
        }
    }
    connected(async |handle| {
        for &index in [LOOPBACK].iter().chain(&blueprint.interfaces) {
            handle.link().set(LinkUnspec::new_with_index(index).up().build()).execute().await?;
        }
        Ok(())
    })
    .map_err(during("configure an interface"))
}

/// Waits until the kernel sends on every interface. Both ends of each veth must be up.
pub(crate) fn await_carrier(blueprint: &Blueprint) -> io::Result<()> {
    let started = Instant::now();
    let all_up = async |handle: Handle| {
        for &index in &blueprint.interfaces {
            let link = handle.link().get().match_index(index).execute().try_next().await?;
            if !link
                .is_some_and(|link| link.attributes.contains(&LinkAttribute::OperState(State::Up)))
            {
                return Ok(false);
            }
        }
        Ok(true)
    };
    while !connected(all_up).map_err(during("read an interface's state"))? {
        if started.elapsed() > CARRIER_TIMEOUT {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "a veth did not come up"));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// Gives a host its addresses and routes. The carrier must be up: the kernel forgets its
/// neighbours when it finds it down.
pub(crate) fn address_host(blueprint: &Blueprint) -> io::Result<()> {
    let (Some(host), &[index]) = (&blueprint.host, &blueprint.interfaces[..]) else {
        return Ok(());
    };
    connected(async |handle| {
        for &Version { own, gateway, network: (network, prefix_len) } in &host.versions {
            // One gateway needs one neighbour entry. An entry for each pair of hosts would overflow
            // the kernel's table, which all namespaces share, at 32 hosts.
            let mut address =
                handle.address().add(index, own, if own.is_ipv4() { 32 } else { 128 });
            address.message_mut().header.flags |= AddressHeaderFlags::Nodad;
            address.execute().await?;
            let route = RouteMessageBuilder::<IpAddr>::new().output_interface(index).onlink();
            let route = route
                .destination_prefix(network, prefix_len)
                .and_then(|route| route.gateway(gateway));
            handle
                .route()
                .add(route.map_err(|_| rtnetlink::Error::RequestFailed)?.build())
                .execute()
                .await?;
            // A stale entry is used at once, and confirmed later. Without one, the kernel would hold
            // back the first packets, and could let later ones overtake them.
            let entry =
                handle.neighbours().add(index, gateway).link_layer_address(&host.gateway_mac);
            entry.state(NeighbourState::Stale).execute().await?;
        }
        Ok(())
    })
    .map_err(during("give a host its address"))
}
