//! Existing interfaces, and the guard that prepares one for a router and restores it afterwards.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use futures_util::TryStreamExt;
use rtnetlink::packet_route::address::{AddressAttribute, AddressScope};
use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkHeader, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::{Handle, LinkMessageBuilder, LinkUnspec};
use xorfabric_dataplane::NetDevice;
use xorfabric_proto::ip_table::LinkState;
use xorfabric_proto::wire::ethernet::Mac;

use crate::netlink::connected;
use crate::{Driver, XdpFeatures, during, ethtool, sys};

/// How often a router's interfaces are read. The kernel's own notice of a carrier can be a second late, and so can its
/// first frame after that, unless someone asks.
const FOLLOW_EVERY: Duration = Duration::from_millis(20);

/// How long to wait for an interface that another router holds. A router that has just been killed holds its interfaces
/// until the kernel has closed its sockets.
const CLAIM_PATIENCE: Duration = Duration::from_secs(2);
/// The features that merge frames beyond the MTU before a packet socket sees them.
const MERGING: [&str; 3] = ["rx-gro", "rx-gro-hw", "rx-lro"];
/// The features that remove a VLAN tag before XDP sees it.
const UNTAGGING: [&str; 2] = ["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"];
/// The settings that keep the driver's interrupt off while a socket polls, as the kernel's `napi` document advises.
const BUSY_POLLING: [(&str, &str); 2] =
    [("napi_defer_hard_irqs", "2"), ("gro_flush_timeout", "200000")];

type Change = LinkMessageBuilder<LinkUnspec>;

/// The properties of a network interface.
#[derive(Clone, Debug, Default)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The interface's MAC address, or `None` if it is not an Ethernet interface.
    pub mac: Option<Mac>,
    /// Whether the interface is a veth.
    pub is_veth: bool,
    /// The interface's MTU in bytes.
    pub mtu: usize,
    /// The number of receive queues that AF_XDP must bind.
    pub queues: usize,
    /// Whether the kernel has an address of global scope on the interface.
    pub is_addressed: bool,
    /// The interface's driver.
    pub driver: Driver,
    /// The interface's index, which a new interface of the same name would not have.
    index: u32,
    is_up: bool,
    is_promiscuous: bool,
}

impl Interface {
    /// Returns all interfaces of the calling thread's network namespace.
    pub fn all() -> io::Result<Vec<Self>> {
        let (links, addresses): (Vec<_>, Vec<_>) = connected(async |handle| {
            let links = handle.link().get().execute().try_collect().await?;
            Ok((links, handle.address().get().execute().try_collect().await?))
        })
        .map_err(during("list the interfaces"))?;
        let is_addressed = |index| {
            addresses.iter().any(|address| {
                (address.header.index, address.header.scope) == (index, AddressScope::Universe)
                    && address.attributes.iter().any(|a| matches!(a, AddressAttribute::Address(_)))
            })
        };
        let complete = |link: &LinkMessage| {
            let found = Self::of(link, is_addressed(link.header.index));
            // Netlink counts the queues that there could be.
            let driver = Driver::of(&found.name);
            let count = if driver.spreads_under_xdp() {
                ethtool::most_channels
            } else {
                ethtool::receive_queues
            };
            Self { queues: count(&found.name).unwrap_or(found.queues), driver, ..found }
        };
        Ok(links.iter().map(complete).collect())
    }

    /// Reads the `interfaces` over and over, and calls `tell` with the place and the state of each, until that returns
    /// false. An interface that has gone is left out.
    pub fn follow(
        interfaces: &[Self],
        mut tell: impl FnMut(usize, LinkState) -> bool,
    ) -> io::Result<()> {
        connected(async |handle| {
            loop {
                for (place, interface) in interfaces.iter().enumerate() {
                    if interface.state(&handle).await.is_some_and(|state| !tell(place, state)) {
                        return Ok(());
                    }
                }
                std::thread::sleep(FOLLOW_EVERY);
            }
        })
    }

    async fn state(&self, handle: &Handle) -> Option<LinkState> {
        let link =
            handle.link().get().match_index(self.index).execute().try_next().await.ok()??;
        let Self { mtu, mac, .. } = Self::of(&link, false);
        let has_carrier = link.header.flags.contains(LinkFlags::LowerUp | LinkFlags::Running);
        Some(LinkState { has_carrier, mtu, mac: mac? })
    }

    /// Returns the interface as the dataplane opens it, with a `ring` of so many frames.
    pub fn device(&self, ring: usize, busy_poll: bool) -> NetDevice {
        let (name, card_ring) = (self.name.clone(), self.driver.receive_ring);
        NetDevice { name, is_veth: self.is_veth, queues: self.queues, ring, card_ring, busy_poll }
    }

    /// Returns what the driver offers AF_XDP, if the kernel tells.
    pub fn xdp_features(&self) -> Option<XdpFeatures> {
        XdpFeatures::of(self.index)
    }

    /// Returns the kernel's names of the offloads and other features that are on.
    pub fn offloads(&self) -> io::Result<Vec<String>> {
        Ok(ethtool::active_features(&self.name)?.into_iter().map(|feature| feature.name).collect())
    }

    fn of(link: &LinkMessage, is_addressed: bool) -> Self {
        let LinkHeader { index, flags, .. } = link.header;
        let (is_up, is_promiscuous) =
            (flags.contains(LinkFlags::Up), flags.contains(LinkFlags::Promisc));
        let mut found =
            Self { queues: 1, is_addressed, index, is_up, is_promiscuous, ..Self::default() };
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => found.name.clone_from(name),
                LinkAttribute::LinkInfo(infos) => {
                    found.is_veth = infos.contains(&LinkInfo::Kind(InfoKind::Veth))
                }
                LinkAttribute::Mtu(mtu) => found.mtu = *mtu as usize,
                LinkAttribute::NumRxQueues(queues) => found.queues = *queues as usize,
                LinkAttribute::Address(mac)
                    if link.header.link_layer_type == LinkLayerType::Ether =>
                {
                    found.mac = mac[..].try_into().ok();
                }
                _ => {}
            }
        }

        found
    }

    /// Returns whether the interface still exists under its name.
    pub fn exists(&self) -> bool {
        sys::index_of(&self.name).is_ok_and(|index| index == self.index)
    }

    /// Claims the interface, brings it up, and switches off the features that would change its frames before they are
    /// read: by XDP if `for_xdp`, and else by a packet socket. Returns the guard that undoes this.
    pub fn borrow(&self, for_xdp: bool) -> io::Result<InterfaceGuard> {
        // An abstract socket name holds in one network namespace, and vanishes with its process.
        let name = SocketAddr::from_abstract_name(format!("xorfabric-interface-{}", self.index))?;
        let started = Instant::now();
        let claim = loop {
            match UnixListener::bind_addr(&name) {
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => return Err(error),
                Err(_) if started.elapsed() < CLAIM_PATIENCE => {
                    std::thread::sleep(CLAIM_PATIENCE / 200)
                }
                Err(_) => {
                    let cause = "another router has all its queues; end that first";
                    return Err(io::Error::new(io::ErrorKind::ResourceBusy, cause));
                }
                Ok(claim) => break claim,
            }
        };
        let mut guard = InterfaceGuard {
            _claim: claim,
            interface: self.clone(),
            features: Vec::new(),
            settings: Vec::new(),
            fabric_mtu: None,
            channels: None,
        };
        let unwanted: &[&str] = if for_xdp { &UNTAGGING } else { &MERGING };
        guard.features = ethtool::switch_off(&self.name, |name| unwanted.contains(&name))
            .map_err(during(format!("switch off {}", unwanted.join(", "))))?;
        if for_xdp && self.driver.spreads_under_xdp() && self.queues > 1 {
            guard
                .set_channels(|_| [0, 0, 0, self.queues as u32])
                .map_err(during("open all its queues"))?;
        }
        if !self.is_up {
            self.set_up(true).map_err(during("bring it up"))?;
        }
        Ok(guard)
    }

    fn set_up(&self, is_up: bool) -> io::Result<()> {
        self.set(|link| if is_up { link.up() } else { link.down() })
    }

    fn set(&self, change: impl FnOnce(Change) -> Change) -> io::Result<()> {
        let link = change(LinkUnspec::new_with_index(self.index));
        connected(async |handle| handle.link().set(link.build()).execute().await)
    }
}

/// A router's claim on an interface. Dropping the guard restores all that was changed.
pub struct InterfaceGuard {
    _claim: UnixListener,
    interface: Interface,
    features: Vec<usize>,
    settings: Vec<(PathBuf, String)>,
    /// The least MTU that the interface needs, if it is in a fabric.
    fabric_mtu: Option<usize>,
    /// The channels that the interface had, if they have been changed.
    channels: Option<ethtool::Channels>,
}

impl InterfaceGuard {
    /// Makes the interface promiscuous, since a fabric has its own MAC addresses, and gives it at least this `mtu`.
    pub fn suit_to_fabric(&mut self, mtu: usize) -> io::Result<()> {
        self.fabric_mtu = Some(mtu);
        self.interface.set(|link| link.promiscuous(true)).map_err(during("make it promiscuous"))?;
        self.keep_mtu().map(drop)
    }

    /// Raises the MTU if it is less than the fabric needs, and returns whether it was.
    pub fn keep_mtu(&self) -> io::Result<bool> {
        let state = connected(async |handle| Ok(self.interface.state(&handle).await))?;
        let Some((now, least)) =
            state.map(|own| own.mtu).zip(self.fabric_mtu).filter(|(now, least)| now < least)
        else {
            return Ok(false);
        };
        let raised = self.interface.set(|link| link.mtu(least as u32));
        raised.map(|()| true).map_err(during(format!("raise its MTU from {now} to {least}")))
    }

    /// Makes the interface keep the order of all frames of its link, and returns the receive queues that it then has.
    /// A card gets one queue. A veth receives on the queue by which its peer has sent, so it only gets one for sending.
    pub fn keep_order(&mut self, for_xdp: bool) -> io::Result<usize> {
        let Interface { is_veth, queues, ref driver, .. } = self.interface;
        if for_xdp && driver.spreads_under_xdp() && queues > 1 {
            return Err(io::Error::other(format!(
                "under XDP it receives on all its {queues} queues, and a link of a fabric must keep its order; give the \
                 virtual machine's card one queue, or use af_packet"
            )));
        }
        let outcome = self.set_channels(|[rx, tx, other, combined]| match combined {
            _ if is_veth => [rx, 1, other, combined],
            _ if queues == 1 => [rx, tx, other, combined],
            0 => [1, tx.min(1), other, 0],
            _ => [0, 0, other, 1],
        });
        if queues > 1 {
            outcome.map_err(during(
                "give it one queue, without which a link of a fabric would lose its order",
            ))?;
        }
        Ok(if is_veth { queues } else { 1 })
    }

    fn set_channels(
        &mut self,
        change: impl FnOnce(ethtool::Channels) -> ethtool::Channels,
    ) -> io::Result<()> {
        let had = ethtool::channels(&self.interface.name)?;
        let wanted = change(had);
        if wanted != had {
            ethtool::set_channels(&self.interface.name, wanted)?;
            self.channels.get_or_insert(had);
        }
        Ok(())
    }

    /// Lets busy polling take the place of the driver's interrupts. Where nothing polls the driver,
    /// that would only delay its frames.
    pub fn defer_interrupts(&mut self, sysfs: &Path) -> io::Result<()> {
        let Interface { name, mac, index, .. } = &self.interface;
        let folder = sysfs.join("class/net").join(name);
        let read = |file| fs::read_to_string(folder.join(file)).map(|text| text.trim().to_owned());
        // /sys shows the namespace that it was mounted in, where the name may be another's.
        let mac = mac.unwrap_or_default().map(|byte| format!("{byte:02x}")).join(":");
        if read("ifindex").ok() != Some(index.to_string()) || read("address")? != mac {
            return Err(io::Error::other("/sys shows another network namespace"));
        }
        for (file, value) in BUSY_POLLING {
            let old = read(file)?;
            fs::write(folder.join(file), value).map_err(during(format!("set {file}")))?;
            self.settings.push((folder.join(file), old));
        }
        Ok(())
    }
}

impl Drop for InterfaceGuard {
    /// Restores the interface. Most errors are ignored, since they mean that the interface has gone.
    fn drop(&mut self) {
        let Interface { name, is_up, .. } = &self.interface;
        if !self.interface.exists() {
            return;
        }
        self.settings.iter().for_each(|(file, old)| drop(fs::write(file, old)));
        let _ = ethtool::set_features(name, &self.features, true);
        if let Some(had) = self.channels {
            // A queue cannot go while the kernel still frees its socket.
            let started = Instant::now();
            while let Err(error) = ethtool::set_channels(name, had) {
                if started.elapsed() > CLAIM_PATIENCE {
                    tracing::warn!("{name}: cannot give it back its queues: {error}");
                    break;
                }
                std::thread::sleep(CLAIM_PATIENCE / 100);
            }
        }
        if self.fabric_mtu.is_some() {
            let Interface { mtu, is_promiscuous, .. } = self.interface;
            let _ = self.interface.set(|link| link.promiscuous(is_promiscuous).mtu(mtu as u32));
        }
        if !is_up {
            let _ = self.interface.set_up(false);
        }
    }
}
