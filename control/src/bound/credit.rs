//! What credit-based flow control costs a link. A window that does not cover its RTT limits the rate, and
//! credit frames take a share of both directions.

use xorfabric_proto::settings::FlowControlKind;
use xorfabric_proto::table::Common;
use xorfabric_proto::{Lane, LaneSet};

use super::network::{Network, Station};

/// The rate that credits allow is an estimate. No figure is given if the link would be overloaded
/// with this many times the estimated loss of rate.
const SAFETY_FACTOR: f64 = 1.25;
/// A link that is slower than its input by more than this share of its spare rate has a queue of its own.
const LEAST_FOR_QUEUE: f64 = 0.05;
/// Lost grants can stall a sender until it requests credit. At most this share of packets may meet such a stall.
const MOST_STALLED: f64 = 1e-5;
/// The largest share of the spare credit that lost frames may hold, on average.
const MOST_IN_LOST_FRAMES: f64 = 0.1;

/// The credit of one lane of a link, counted in that lane's mean frames.
pub(super) struct Window {
    /// The number of frames that the sender can start without a grant.
    frames: f64,
    /// The number of frames that one grant covers.
    grant: f64,
    /// The number of frames after which the sender reports its count, in a credit frame of its own.
    report: f64,
    /// The seconds from a frame's start until its credit is back, if the frame is not queued.
    rtt: f64,
    /// The seconds that the sender's own report takes. The report delays one frame of each window.
    report_time: f64,
    /// The bytes of a mean frame.
    len: f64,
    /// The seconds that a mean frame occupies the link.
    service: f64,
    /// The lane's frames per second.
    rate: f64,
}

impl Window {
    pub(super) fn new(network: &Network, station: &Station, lane: Lane) -> Self {
        let common = &network.tables.common;
        let buffers = network.ingress(station);
        let reverse = &network.stations[station.reverse];
        let parts_of = |lane| station.parts.iter().filter(move |part| part.kind.queue.0 == lane);
        let rate: f64 = parts_of(lane).map(|part| part.rate).sum();
        let len = parts_of(lane).map(|part| part.rate * part.len as f64).sum::<f64>() / rate;
        let service = parts_of(lane).map(|part| part.load()).sum::<f64>() / rate;
        // Short frames catch up with the longest, and keep their credit until it has left the next router.
        let longest = parts_of(lane).map(|part| part.service).fold(0.0, f64::max);

        // A grant waits for the frame that is being sent.
        let behind = reverse.load.min(1.0) * reverse.longest / 2.0;
        let return_time = station.delay + behind + reverse.control_frame + reverse.delay;
        // Each other lane of a pool holds its bytes in flight, and a part that has not been granted again.
        let held = |other: Lane| {
            let in_flight: f64 = parts_of(other)
                .map(|part| part.rate * part.len as f64 * (part.service + return_time))
                .sum();
            ((in_flight * 1.2) as u64)
                .min(buffers.buffer.get() / common.lossless.iter().count() as u64)
        };
        let ceiling =
            buffers.pooling.map_or(buffers.xoff.get(), |pooling| pooling.ceiling(lane, held));
        let room = ceiling as f64 - common.max_frame() as f64;
        let part = Common::credit_part(ceiling, common.max_frame()) as f64;
        Self {
            frames: (room / len + 1e-9).floor().max(0.0) + 1.0,
            grant: (part / len - 1e-9).ceil(),
            report: (buffers.xoff.get() as f64 / len - 1e-9).ceil(),
            rtt: longest + return_time,
            report_time: station.control_frame,
            len,
            service,
            rate,
        }
    }

    /// Returns the seconds per frame, if frames follow each other as fast as credit comes back.
    fn pace(&self) -> f64 {
        let whole_grants = (self.frames / self.grant).floor().max(1.0) * self.grant;
        // Frames beyond the whole grants are sent while the sender would wait for the last of a grant.
        let beyond = (self.frames - whole_grants).max(0.0);
        (self.rtt + self.report_time + (self.grant - 1.0 - beyond) * self.service) / whole_grants
    }

    /// Returns the bytes that can wait at the far end before the sender runs out of credit, while it sends `extra`
    /// frames per second beyond its usual rate.
    pub(super) fn spare_bytes(&self, extra: f64) -> f64 {
        let in_flight = self.rtt * (self.rate + extra).min(1.0 / self.service);
        (self.frames - (self.grant - 1.0) / 2.0 - in_flight).max(0.0) * self.len
    }
}

/// Returns whether the fabric's flow control is by credits.
pub(super) fn is_on(network: &Network) -> bool {
    network.tables.common.flow_control == FlowControlKind::Credit
}

/// Returns the window of each lossless lane that `station` uses.
fn windows(network: &Network, station: &Station) -> Vec<Window> {
    let used: LaneSet =
        station.parts.iter().filter(|part| part.rate > 0.0).map(|part| part.kind.queue.0).collect();
    let lanes = used.within(network.tables.common.lossless);
    lanes.iter().map(|lane| Window::new(network, station, lane)).collect()
}

/// Sets the `slowdown` of each link for its credit window and for the credit frames that it carries.
pub(super) fn slow_links(network: &mut Network) {
    if !is_on(network) {
        return;
    }
    for index in 0..network.stations.len() {
        slow_link(network, index);
    }
    for index in 0..network.stations.len() {
        let station = &network.stations[index];
        let spare = 1.0 - station.utilisation();
        let is_slower = station.parts.iter().any(|part| {
            let before = part.pacer().map_or(1.0, |pacer| network.stations[pacer].slowdown);
            part.service * station.slowdown
                > part.service_before * before * (1.0 + LEAST_FOR_QUEUE * spare)
        });
        network.stations[index].has_queue |= is_slower;
    }
}

fn slow_link(network: &mut Network, index: usize) {
    let station = &network.stations[index];
    let own = windows(network, station);
    let reverse = windows(network, &network.stations[station.reverse]);
    let grants: f64 = reverse.iter().map(|window| window.rate / window.grant).sum();
    let reports = own.iter().map(|window| window.rate / window.report).fold(0.0, f64::max);
    // A grant carries the report too, so reports are sent only in the gaps between grants.
    let reports = if reports > 0.0 { reports * (-grants / reports).exp() } else { 0.0 };
    let control_load = (grants + reports) * station.control_frame;
    let for_control = 1.0 / (1.0 - control_load).max(0.01);

    let busy = |window: &Window| window.rate * window.pace();
    let tightest = own.iter().max_by(|a, b| busy(a).total_cmp(&busy(b)));
    let limiting = tightest.filter(|window| busy(window) > station.load * for_control);
    // A sender stalls if all grants that it has to spare are lost in a row. Lost frames keep their credit
    // until the next report.
    let may_stall = own.iter().any(|window| {
        let spare = window.spare_bytes(f64::INFINITY) / window.len;
        let lost_frames = station.table.link.loss * window.report;
        let lost_grants = network.control_loss(station).powf((spare / window.grant).floor() + 1.0);
        lost_grants > MOST_STALLED || lost_frames > MOST_IN_LOST_FRAMES * (spare + 1.0)
    });

    let station = &mut network.stations[index];
    station.slowdown = for_control;
    station.credit_wait_odds = 1.0;
    if let Some(window) = limiting {
        station.slowdown = busy(window) / station.load;
        station.credit_wait_odds = erlang_c(window.frames, busy(window).min(1.0)) / busy(window);
        station.has_queue = true;
    }
    let name = station.name();
    if may_stall {
        station.trouble =
            Some(format!("{name} has too few credits to make up for the frames that it loses"));
    } else if station.utilisation() < 1.0 && worst_utilisation(station) >= 1.0 {
        let percent = station.utilisation() * 100.0;
        station.trouble = Some(format!(
            "{name} is offered about {percent:.0}% of what its credits allow, and may be overloaded"
        ));
    }
}

/// Returns the utilisation of `station` if credits cost it more than is estimated.
pub(super) fn worst_utilisation(station: &Station) -> f64 {
    station.utilisation() + station.load * (station.slowdown - 1.0).max(0.0) * (SAFETY_FACTOR - 1.0)
}

/// Returns the probability that all `credits` are in use, if each is in use for the share `busy` of the time.
fn erlang_c(credits: f64, busy: f64) -> f64 {
    let offered = credits * busy;
    let lost = (1..=credits as u32)
        .fold(1.0, |lost, count| offered * lost / (f64::from(count) + offered * lost));
    lost / (1.0 - busy * (1.0 - lost))
}
