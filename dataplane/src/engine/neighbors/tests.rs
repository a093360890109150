//! Routers that each have a shard to themselves, in virtual time. The test carries their frames.

use std::collections::{BTreeSet, VecDeque};

use xorfabric_proto::faults::Health;
use xorfabric_proto::settings::{Drain, FlowControlKind, PauseEncoding, Segment, Settings};
use xorfabric_proto::wire::ethernet::{self, UNTAGGED_LEN};
use xorfabric_proto::{NodeId, Time};

use super::*;
use crate::counters::{Counters, DropReason};
use crate::engine::wires::Output;
use crate::node::Mismatch;
use crate::testing::{packet, tables};

const STEP: Time = Time::micros(50);
const LEN: usize = 1400;

struct Process {
    shard: Shard,
    known_routers: KnownRouters,
    /// The node at the other end of each I/O port.
    peers: Vec<NodeId>,
    /// The frames that wait in the process's sockets, each with its I/O port.
    rings: VecDeque<(usize, Vec<u8>)>,
    is_stopped: bool,
}

/// A 3×3 torus, whose router `i` has host `i`.
struct Apart {
    tables: Arc<Tables>,
    processes: Vec<Process>,
    incarnations: Vec<u64>,
    now: Time,
    /// Returns the router that a frame between two routers seems to be from, or `None` if the frame does not arrive.
    cable: fn([usize; 2], &[u8]) -> Option<usize>,
    sent: u16,
    delivered: BTreeSet<u16>,
}

impl Apart {
    fn new(change: impl FnOnce(&mut Settings)) -> Self {
        let tables = tables(|settings| {
            settings.live = Some(crate::ENGINE_LAG);
            settings.is_multi_process = true;
            change(settings);
        });
        let (processes, delivered, incarnations) = (Vec::new(), BTreeSet::new(), (1..=9).collect());
        let mut apart = Self {
            tables: tables.into(),
            processes,
            incarnations,
            now: Time::ZERO,
            cable: |ends, _| Some(ends[0]),
            sent: 0,
            delivered,
        };
        apart.processes = (0..9).map(|router| apart.process(router, 1)).collect();
        apart.introduce();
        apart
    }

    fn process(&self, index: usize, fabric: u64) -> Process {
        let (router, ports) = (RouterId::new(index), &self.tables.routers[index].ports);
        let to_routers =
            || ports.iter().enumerate().filter(|(_, port)| port.peer.router().is_some());
        let places: Vec<_> =
            to_routers().map(|(port, _)| (router.into(), PortId::new(port))).collect();
        let mut shard =
            Shard::new(&self.tables, &Default::default(), index, &places, |_| None).unwrap();
        shard.env.now = self.now;
        let known_routers = KnownRouters::new(
            &mut shard,
            &self.tables,
            RouterIdentity {
                router,
                fabric,
                incarnation: self.incarnations[index],
                ..Default::default()
            },
        );
        let peers = [HostId::new(index).into()]
            .into_iter()
            .chain(to_routers().map(|(_, port)| port.peer))
            .collect();
        Process { shard, known_routers, peers, rings: VecDeque::new(), is_stopped: false }
    }

    fn introduce(&mut self) {
        self.processes
            .iter_mut()
            .for_each(|one| one.known_routers.meet(&mut one.shard, &self.incarnations));
    }

    fn restart(&mut self, router: usize, fabric: u64) {
        self.incarnations[router] += 100;
        self.processes[router] = self.process(router, fabric);
        self.introduce();
    }

    /// Runs for `millis` milliseconds. If `is_loaded`, h0 and h2 each send 75 Mbit/s over the link from r1 to r4.
    fn run(&mut self, millis: u64, is_loaded: bool) {
        for step in 0..Time::millis(millis).as_nanos() / STEP.as_nanos() {
            self.now += STEP;
            for (from, to) in [(0, 4), (2, 4)].into_iter().filter(|_| is_loaded && step % 3 == 0) {
                let mut frame = [vec![0; UNTAGGED_LEN], packet(from, to, self.sent, LEN)].concat();
                ethernet::emit_untagged(&mut frame, ethernet::IPV4);
                self.processes[from].rings.push_back((0, frame));
                self.sent += 1;
            }
            (0..9).for_each(|router| self.turn(router));
        }
    }

    fn turn(&mut self, router: usize) {
        let (Process { shard, peers, rings, is_stopped: false, .. }, now) =
            (&mut self.processes[router], self.now)
        else {
            return;
        };
        shard.env.now = shard.env.now.max(now - crate::ENGINE_LAG.catch_up);
        for (io_port, frame) in rings.drain(..) {
            let mut intake = shard.intake(io_port);
            intake.copy(&frame);
            intake.finish().into_iter().for_each(|frames| shard.inject(now, io_port, frames));
        }
        let mut leaving = Vec::new();
        while let Some(Output { io_port, mut frames }) = shard.advance(now) {
            while let Some(frame) = frames.pop(&shard.env.pool) {
                leaving.push((peers[io_port], shard.env.pool.bytes(&frame).to_vec()));
                shard.env.pool.free(frame);
            }
        }
        for (peer, frame) in leaving {
            match peer.router().map(RouterId::index) {
                Some(to) => {
                    let (far, ring) = (&mut self.processes[to], self.tables.common.ring.unwrap());
                    let from = (self.cable)([router, to], &frame)
                        .map(|from| NodeId::from(RouterId::new(from)));
                    let Some(io_port) = far.peers.iter().position(|&peer| Some(peer) == from)
                    else {
                        continue;
                    };
                    far.rings.push_back((io_port, frame));
                    let waiting =
                        || far.rings.iter().filter(|waiting| waiting.0 == io_port).count();
                    assert!(
                        far.rings.len() <= ring || waiting() <= ring,
                        "a ring of r{to} overflows"
                    );
                }
                None if frame.len() == UNTAGGED_LEN + LEN => {
                    let number = u16::from_be_bytes([frame[34], frame[35]]);
                    assert_eq!(
                        frame[42..],
                        packet(0, 4, number, LEN)[28..],
                        "packet {number} is corrupt"
                    );
                    assert!(self.delivered.insert(number), "packet {number} has come twice");
                }
                None => {}
            }
        }
    }

    fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        self.processes.iter().for_each(|one| counters.merge(&one.shard.env.counters));
        counters
    }

    fn missing(&self) -> u64 {
        u64::from(self.sent) - self.delivered.len() as u64 - self.counters().refused
    }

    /// Returns the state of the link from `router` to `peer`, as `router` sees it.
    fn view(&self, router: usize, peer: usize) -> (Health, Option<Mismatch>) {
        let port = self.tables.routers[router]
            .ports
            .iter()
            .position(|port| port.peer == RouterId::new(peer).into());
        let place = (RouterId::new(router).into(), PortId::new(port.unwrap()));
        self.processes[router]
            .shard
            .port(place)
            .map(|port| (port.health(), port.mismatch()))
            .unwrap()
    }
}

#[test]
fn links_open_within_a_few_round_trips_and_each_mismatch_keeps_one_closed() {
    let views = |change: fn(&mut Settings), prepare: fn(&mut Apart), millis| {
        let mut apart = Apart::new(change);
        prepare(&mut apart);
        apart.run(millis, false);
        assert_eq!((apart.view(3, 4), apart.counters().drops.total()), ((Health::Up, None), 0));
        [apart.view(0, 1), apart.view(1, 0)]
    };
    let (up, closed) = ((Health::Up, None), |mismatch| (Health::Suspected, mismatch));
    assert_eq!(views(|_| {}, |_| {}, 2), [up; 2]);
    assert_eq!(
        views(|_| {}, |apart| apart.restart(0, 2), 200),
        [closed(Some(Mismatch::Settings)); 2]
    );

    let crossed = |apart: &mut Apart| {
        apart.cable = |[from, to], _| Some(if to == 0 && from < 3 { 3 - from } else { from })
    };
    assert_eq!(
        views(|_| {}, crossed, 200),
        [closed(Some(Mismatch::Cable(RouterId::new(2)))), closed(None)]
    );

    let bridged = |apart: &mut Apart| {
        apart.cable = |ends, frame| {
            (ends != [1, 0] || !frame.starts_with(&ethernet::PAUSE_DESTINATION)).then_some(ends[0])
        };
    };
    assert_eq!(views(|_| {}, bridged, 200), [closed(Some(Mismatch::Pauses)), closed(None)]);
    assert_eq!(
        views(|s| s.flow_control.pause_encoding = PauseEncoding::Private, bridged, 2),
        [up; 2]
    );
    assert_eq!(views(|s| s.flow_control.kind = FlowControlKind::Credit, bridged, 2), [up; 2]);

    let narrow = |apart: &mut Apart| {
        apart.cable = |ends, frame| (ends != [1, 0] || frame.len() <= 1518).then_some(ends[0])
    };
    assert_eq!(
        views(|_| {}, narrow, 200),
        [closed(Some(Mismatch::LongFrames(1677))), closed(None)]
    );
}

#[test]
fn a_stall_within_the_safe_one_loses_nothing() {
    use FlowControlKind::{Credit, FPfc, Pfc};
    for (kind, drain) in [
        (Pfc, Drain::Off),
        (FPfc, Drain::Off),
        (Credit, Drain::Off),
        (Pfc, Drain::Xor),
        (Credit, Drain::Segment),
    ] {
        for nearly_paused in [1, 3, 4] {
            let mut apart = Apart::new(|s| (s.flow_control.kind, s.coding.drain) = (kind, drain));
            apart.run(60, true);
            apart.processes[nearly_paused].is_stopped = true;
            apart.run(360, true);
            apart.processes[nearly_paused].is_stopped = false;
            apart.run(20, true);
            apart.run(400, false);
            let drops = apart.counters().drops;
            let lost = drops.total() - drops[DropReason::ControlLoss];
            assert_eq!(
                (apart.missing(), lost),
                (0, 0),
                "{kind:?}, {drain:?}, r{nearly_paused}: {drops:?}"
            );
        }
    }
}

#[test]
fn after_any_router_has_started_again_all_goes_on_as_before() {
    use FlowControlKind::{Credit, Pfc};
    for (kind, drain) in [(Pfc, Drain::Xor), (Credit, Drain::Segment), (Credit, Drain::Off)] {
        for restarted in [0, 1, 3, 4] {
            let mut apart = Apart::new(|s| {
                (s.flow_control.kind, s.coding.drain) = (kind, drain);
                s.repair.segment = (drain == Drain::Off).then_some(Segment::Dynamic);
                s.topology.host_rate = "400Mbit".parse().ok();
            });
            apart.run(50, true);
            let refused = apart.processes[restarted].shard.env.counters.refused;
            apart.restart(restarted, 1);
            apart.run(30, true);
            apart.run(300, false);
            let (missing, before) = (apart.missing(), apart.counters());
            let context = format!("{kind:?}, {drain:?}, r{restarted}: {:?}", before.drops);
            assert!(
                missing - refused < 400 && before.drops[DropReason::BufferFull] == 0,
                "{missing} in {context}"
            );

            apart.run(50, true);
            apart.run(300, false);
            let after = apart.counters();
            assert_eq!((apart.missing(), &after.drops), (missing, &before.drops), "{context}");
            assert_eq!(
                after.decoded_packets > before.decoded_packets + 100,
                drain != Drain::Off,
                "{context}"
            );
            assert!(apart.processes.iter().all(|one| one.shard.is_empty()), "{context}");
        }
    }
}
