//! Multi-process mode: the size of each router's kernel ring, and how long a router's process may stall.
//!
//! Nothing stops a neighbour's clock while a router stalls. So all that is sent meanwhile must fit the ring, and all
//! that fits the ring must fit the headroom.

use xorfabric_proto::settings::Settings;
use xorfabric_proto::table::{Common, LONGEST_BURST, Link, PortTable, Tables};
use xorfabric_proto::wire::ethernet::{self, MIN_FRAME, UNTAGGED_LEN};
use xorfabric_proto::{Invalid, Time};

use crate::buffers;

const MOST_ROUTERS: usize = 1024;
/// The default ring size in frames: a quarter of a second of full-size packets at 100 Mbit/s.
const USUAL_RING: usize = 2048;
/// The largest default ring size in frames. A larger ring is used only if `engine.ring` asks for it.
const LARGEST_USUAL_RING: usize = 16_384;
/// The ring slots that are kept for hellos, pauses, credits and ACKs.
const CONTROL_SLOTS: usize = LONGEST_BURST;

/// How long the process of a router may stall without losing packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stall {
    /// The longest stall that loses no full-size packet which has entered the fabric on a lossless class.
    pub fabric: Time,
    /// The longest stall that also loses no such packet which the router's own hosts send at line rate.
    pub hosts: Time,
}

/// Gives each router a thread to itself, and sets the ring. The thresholds and the hellos must be in place.
pub(crate) fn set(settings: &mut Settings, tables: &mut Tables) -> Result<(), Invalid> {
    let credited =
        tables.ports().filter_map(|port| credited_frames(&tables.common, port, MIN_FRAME));
    let for_credit = credited.max().map_or(0, |frames| frames + USUAL_RING);
    let (common, routers) = (&mut tables.common, tables.routers.len());
    if let Some(ring) =
        settings.ring.filter(|ring| !ring.is_power_of_two() || !Common::RINGS.contains(ring))
    {
        let remedy = format!(
            "give a power of two from {} to {}",
            Common::RINGS.start(),
            Common::RINGS.end()
        );
        return Err(Invalid::new("engine.ring", format!("it cannot be {ring}"), remedy));
    } else if !settings.is_multi_process {
        return Ok(());
    } else if routers > MOST_ROUTERS {
        let cause = format!("{routers} routers are too many for a process each");
        let remedy = format!("use at most {MOST_ROUTERS}, or `shared`, or `--sim`");
        return Err(Invalid::new("engine.processes", cause, remedy));
    } else if settings.threads > 1 {
        let cause = "a router that is a process of its own has one thread";
        return Err(Invalid::new("engine.threads", cause, "leave it out"));
    } else if common.hellos.is_none() {
        let cause = "routers that are processes of their own find each other by hellos";
        return Err(Invalid::new("routing.hello", cause, "leave it out"));
    }

    let usual = for_credit.next_power_of_two().clamp(USUAL_RING, LARGEST_USUAL_RING);
    common.ring = Some(*settings.ring.get_or_insert(usual));
    tables.routers.iter_mut().enumerate().for_each(|(index, router)| router.thread = index);
    Ok(())
}

/// Returns the most frames of `len` bytes that a sender can have credit for, or `None` unless all classes use credits.
fn credited_frames(common: &Common, port: &PortTable, len: usize) -> Option<usize> {
    (buffers::has_credits(common) && common.lanes.data() == common.lossless)
        .then(|| buffers::shared(common, port).get() as usize / len)
}

/// Returns how long a router may stall, or `None` unless the fabric is multi-process and some class is lossless.
pub(crate) fn stall(tables: &Tables) -> Option<Stall> {
    let common = &tables.common;
    let (ring, hellos) = common.ring.zip(common.hellos).filter(|_| !common.lossless.is_empty())?;
    let (slots, frame) = (ring - CONTROL_SLOTS, UNTAGGED_LEN + common.host_mtu);
    let to_fill =
        |link: Link| link.nominal_rate().time_for(ethernet::wire_len(frame) * slots as u64);

    // A sender stops when its credit is spent, or when it suspects the link. Its last frame from the other end may have
    // come two intervals before the stall.
    let is_credit_held =
        |port| credited_frames(common, port, frame).is_some_and(|frames| frames <= slots);
    let suspicion = hellos.interval * (u64::from(hellos.misses) + 2);
    let ports = tables.routers.iter().flat_map(|router| &router.ports);
    let between_routers =
        ports.filter(|port| port.peer.router().is_some() && !is_credit_held(port));
    let rings = between_routers.filter_map(|port| {
        let base_rtt = port.link.base_rtt(common.max_frame());
        Some(to_fill(port.link)).filter(|&full| full < suspicion + base_rtt)
    });
    let fabric =
        rings.chain(common.watchdog).fold(hellos.patience() - hellos.interval * 2, Time::min);
    let hosts = tables.adapters.iter().map(|port| to_fill(port.link)).fold(fabric, Time::min);
    Some(Stall { fabric, hosts })
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::settings::FlowControlKind::{self, Credit, Pfc};

    use crate::testing::settings;

    #[test]
    fn rings_bound_a_stall_under_pfc_and_only_hellos_do_under_credits() {
        let micros = |kind: FlowControlKind, rate: &str| {
            let mut settings = settings(&format!("kind='mesh', dims=[3], rate='{rate}'"));
            settings.live = Some(xorfabric_dataplane::ENGINE_LAG);
            settings.is_multi_process = true;
            settings.flow_control.kind = kind;
            let stall = crate::testing::plan_of(settings).unwrap().safe_stall()?;
            Some([stall.fabric, stall.hosts].map(|time| time.as_nanos() / 1000))
        };
        // 1984 frames of 1538 bytes on the wire, and 18 intervals of 20 ms.
        assert_eq!(micros(Pfc, "100Mbit"), Some([360_000, 244_111]));
        assert_eq!(micros(Pfc, "10Gbit"), Some([2441; 2]));
        assert_eq!(micros(Credit, "10Gbit"), Some([360_000, 10_000]));
        assert_eq!(micros(FlowControlKind::None, "100Mbit"), None);
    }
}
