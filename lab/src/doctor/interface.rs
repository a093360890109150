//! `doctor INTERFACE`: what one interface offers a router. It only reads, so the interface may be in use.

use std::fmt;
use xorfabric_control::RouterFile;

use serde::Serialize;
use xorfabric_deploy::{Interface, PauseSettings, XdpFeatures};

use crate::Error;
use crate::router::checks;

/// The offloads that are shown, by the kernel's names.
const OFFLOADS: [&str; 8] = [
    "rx-checksum",
    "rx-gro",
    "rx-gro-hw",
    "rx-lro",
    "rx-hashing",
    "rx-vlan-hw-parse",
    "rx-vlan-stag-hw-parse",
    "tx-tcp-segmentation",
];

/// The findings about one interface.
#[derive(Serialize)]
pub struct InterfaceDoctor {
    interface: String,
    driver: Option<String>,
    mtu: usize,
    queues: usize,
    /// The descriptors in the card's ring for each receive queue.
    card_ring: Option<usize>,
    /// Whether the driver runs XDP programs, and has zero copy. A kernel before 6.3 does not tell.
    native_xdp: Option<bool>,
    zero_copy: Option<bool>,
    /// Those of the `OFFLOADS` that are on.
    offloads: Vec<String>,
    pause: Option<PauseSettings>,
    /// What will not work, each with its remedy.
    problems: Vec<String>,
}

impl InterfaceDoctor {
    /// Examines the interface with this `name`, in the calling thread's network namespace.
    pub fn examine(name: &str) -> Result<Self, Error> {
        let found = crate::router::find_interfaces([name].into_iter(), &Interface::all()?)
            .map_err(|invalid| Error::bad_input(invalid.cause, invalid.remedy))?
            .remove(0);
        let xdp = found.xdp_features();
        let mut offloads = found.offloads().map_err(Error::during("read its offloads"))?;
        offloads.retain(|name| OFFLOADS.contains(&&name[..]));
        Ok(Self {
            problems: problems(&found, xdp),
            interface: found.name,
            driver: found.driver.name,
            mtu: found.mtu,
            queues: found.queues,
            card_ring: Some(found.driver.receive_ring).filter(|&ring| ring > 0),
            native_xdp: xdp.map(|xdp| xdp.is_native),
            zero_copy: xdp.map(|xdp| xdp.has_zero_copy),
            offloads,
            pause: found.driver.pause,
        })
    }
}

fn problems(interface: &Interface, xdp: Option<XdpFeatures>) -> Vec<String> {
    let (name, mut all) = (&interface.name, Vec::new());
    all.extend(checks::drops_pauses(interface).map(|(cause, remedy)| format!("{cause}; {remedy}")));
    all.extend(checks::too_many_queues(interface, 1));
    if interface.mtu > RouterFile::LARGEST_MTU {
        all.push(format!(
            "its MTU is too large for a router; lower it with `ip link set {name} mtu {}`",
            RouterFile::LARGEST_MTU
        ));
    }
    if interface.is_addressed {
        all.push("the kernel has an address there, and would lose it to a router, which takes all frames".into());
    }
    if xdp.is_some_and(|xdp| !xdp.is_native) && !interface.is_veth {
        all.push("its driver runs no XDP program, so af_xdp takes the kernel's slower path".into());
    }
    if interface.driver.pause.is_some_and(|pause| pause.rx || pause.tx) {
        all.push(format!(
            "the card's own 802.3x pauses stop all classes, and no counter of the router shows them; switch them off with \
             `ethtool -A {name} autoneg off rx off tx off`"
        ));
    }
    all
}

impl fmt::Display for InterfaceDoctor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = |is_on| if is_on { "on" } else { "off" };
        let offer = |has: Option<bool>| {
            has.map_or("unknown before Linux 6.3", |has| if has { "yes" } else { "no" })
        };
        let pause =
            self.pause.map(|pause| format!("rx {}, tx {}", state(pause.rx), state(pause.tx)));
        let ring =
            self.card_ring.map_or(String::new(), |ring| format!(", each with a ring of {ring}"));
        writeln!(f, "interface   {}", self.interface)?;
        writeln!(f, "driver      {}", self.driver.as_deref().unwrap_or("unknown"))?;
        writeln!(f, "mtu         {}", self.mtu)?;
        writeln!(f, "queues      {}{ring}", self.queues)?;
        writeln!(f, "native XDP  {}", offer(self.native_xdp))?;
        writeln!(f, "zero copy   {}", offer(self.zero_copy))?;
        writeln!(
            f,
            "offloads    {}",
            if self.offloads.is_empty() { "none".into() } else { self.offloads.join(", ") }
        )?;
        writeln!(f, "pause       {}\n", pause.as_deref().unwrap_or("the driver has no settings"))?;
        if self.problems.is_empty() {
            return writeln!(f, "Nothing is known to keep a router from working there.");
        }
        writeln!(f, "What will not work:")?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "- {problem}"))
    }
}
