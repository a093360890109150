//! A congested fabric with any mechanism, fed any frames: by a host, which must change nothing for others, or at any
//! port of any node, which must at least be survived.

use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use xorfabric_proto::wire::ethernet::{self, Header, TAGGED_LEN, UNTAGGED_LEN};
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::{HostId, NodeId, PortId, Time, address};
use xorfabric_sim::Simulation;

use crate::samples::{FRAMES, PLANS, congest, flows, forge, host, router, simulation};

const MOST_FRAMES: usize = 48;
/// The adapter's port toward its host.
const HOST_PORT: PortId = PortId::new(1);
const PATIENCE: Time = Time::millis(2000);

/// What hosts receive when nobody meddles.
static UNDISTURBED: LazyLock<Vec<Received>> =
    LazyLock::new(|| (0..PLANS.len()).map(|plan| Play::new(plan).finish().1).collect());

type Received = Vec<(Time, Vec<u8>)>;

struct Play {
    plan: usize,
    fabric: Simulation,
    now: Time,
    sent: Vec<Vec<u8>>,
    received: Received,
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    crate::any_choices(2 * PLANS.len() as u8, 200)
}

pub(crate) fn play(input: &[u8]) {
    let input = &mut Unstructured::new(input);
    let choice = input.choose_index(2 * PLANS.len()).unwrap();
    let play = Play::new(choice / 2);
    if choice.is_multiple_of(2) { from_a_host(play, input) } else { from_anywhere(play, input) }
}

impl Play {
    fn new(plan: usize) -> Self {
        let mut fabric = simulation(&PLANS[plan].tables);
        fabric.add_flows(flows());
        Self { plan, sent: congest(&mut fabric), fabric, now: Time::ZERO, received: Vec::new() }
    }

    fn wait(&mut self, time: Time) {
        self.now += time;
        self.fabric.run_until(self.now, |at, _, frame| {
            self.received.push((at, frame[UNTAGGED_LEN..].to_vec()))
        });
    }

    /// Waits a while, lets a forged frame arrive at `place`, and returns that frame.
    fn meddle(&mut self, input: &mut Unstructured, place: (NodeId, PortId)) -> Result<Vec<u8>> {
        self.wait(Time::micros(4 * input.int_in_range(0..=255)?));
        let frame = forge(input, &FRAMES[self.plan])?;
        self.fabric.shards.first().intrude(place, &frame);
        Ok(frame)
    }

    fn finish(mut self) -> (Vec<Vec<u8>>, Received) {
        // A forged frame arrives between turns, so a reply to it reaches the host only with the adapter's next turn.
        self.fabric.send(HostId::new(8), 1, |bytes| bytes.fill(0));
        while !self.fabric.is_empty() {
            assert!(self.now < PATIENCE, "the fabric does not drain");
            self.wait(Time::millis(2));
        }
        (self.sent, self.received)
    }
}

fn from_anywhere(mut play: Play, input: &mut Unstructured) {
    let mut step = |input: &mut Unstructured| {
        let number = *input.choose(&[4, 1, 0, 2, 7])?;
        let place = match input.int_in_range(0..=5)? {
            5 => (host(number), PortId::new(0)),
            port => (router(number), PortId::new(port)),
        };
        play.meddle(input, place)
    };
    let _ = (0..MOST_FRAMES).all(|_| !input.is_empty() && step(input).is_ok());
    play.wait(Time::millis(30));
    std::hint::black_box(play.fabric.halt().is_ok());
}

fn from_a_host(mut play: Play, input: &mut Unstructured) {
    let (plan, mut forged) = (play.plan, Vec::new());
    for _ in 0..MOST_FRAMES {
        let frame =
            if input.is_empty() { None } else { play.meddle(input, (host(8), HOST_PORT)).ok() };
        // An adapter also takes a frame with a priority tag from its host.
        let packet = |frame: Vec<u8>| {
            let header = Header::parse(&frame)?;
            let start = if header.lane.is_some() { TAGGED_LEN } else { UNTAGGED_LEN };
            matches!(header.ether_type, ethernet::IPV4 | ethernet::IPV6)
                .then(|| essence(&frame[start..]))?
        };
        forged.extend(frame.and_then(packet));
    }
    let (sent, mut received) = play.finish();
    // Routers and adapters answer some packets, and fragment those that are too long for a link.
    let is_as_sent = |packet: Packet| {
        let is_of_router =
            address::node_at(packet.source()).is_some_and(|node| node.router().is_some());
        packet.is_whole() && !is_of_router && !matches!(packet.protocol(), 1 | 58)
    };
    received.retain(|(_, bytes)| Packet::parse(bytes).is_some_and(is_as_sent));
    if forged.is_empty() {
        assert!(received == UNDISTURBED[plan], "a frame that is no packet has changed something");
    }
    let mut unexplained = Vec::from_iter(received.iter().filter_map(|(_, packet)| essence(packet)));
    let mut take = |packet: &Vec<u8>| {
        unexplained.iter().position(|own| own == packet).map(|at| unexplained.remove(at)).is_some()
    };
    assert!(
        sent.iter().all(|packet| take(&essence(packet).unwrap())),
        "another host's packet was lost or changed"
    );
    forged.iter().for_each(|packet| _ = take(packet));
    assert!(unexplained.is_empty(), "a host got what nobody sent: {unexplained:02x?}");
}

/// Returns the parts of a packet that the fabric must not change. Routers fill in the options of IPv4.
fn essence(bytes: &[u8]) -> Option<Vec<u8>> {
    let packet = Packet::parse(bytes)?;
    let header = format!(
        "{} {} {} {} ",
        packet.source(),
        packet.destination(),
        packet.protocol(),
        packet.class()
    );
    let is_capable = u8::from(ip::ecn(bytes) != 0);
    Some([header.as_bytes(), &[is_capable], packet.payload()].concat())
}
