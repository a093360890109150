//! A shard that is fed with frames which no router or host makes.

use proptest::prelude::*;
use xorfabric_proto::settings::Drain;
use xorfabric_proto::wire::ethernet::{self, UNTAGGED_LEN};
use xorfabric_proto::{NodeId, PortId, RouterId, Time};

use super::*;
use crate::testing::{congest, seeded, tables};
use crate::{DropReason, Mechanisms};

const LATER: Time = Time::millis(100_000);

/// Runs a congested fabric whose frames between routers all pass through `meddle`, which may change each frame and
/// returns the I/O port by which it comes back in. Returns the shard and the number of packets that reached hosts.
fn meddled(drain: Drain, mut meddle: impl FnMut(usize, &mut Vec<u8>) -> usize) -> (Shard, usize) {
    let tables = tables(|settings| {
        (settings.topology.host_rate, settings.coding.drain) = ("101M".parse().ok(), drain);
        settings.flow_control.xoff = Some("20kB".parse().unwrap());
    });
    let ends: Vec<_> = (0..9)
        .flat_map(|r| (1..5).map(move |p| (NodeId::from(RouterId::new(r)), PortId::new(p))))
        .collect();
    let peer_of = |io_port: usize| {
        let (router, port) = ends[io_port - 9];
        let table = &tables.routers[router.position(0)].ports[port.index()];
        9 + ends.iter().position(|&end| end == (table.peer, table.peer_port)).unwrap()
    };
    let mut shard = Shard::new(&tables, &Mechanisms::default(), 0, &ends, |_| None).unwrap();
    let inject = |shard: &mut Shard, io_port, bytes: &[u8]| {
        shard.inject_one(Time::ZERO, io_port, [bytes.len(); 2], |frame| {
            frame.copy_from_slice(bytes)
        });
    };
    congest(|from, packet| {
        let mut frame = [&[0; UNTAGGED_LEN], packet].concat();
        ethernet::emit_untagged(&mut frame, ethernet::IPV4);
        inject(&mut shard, from, &frame);
    });

    let mut delivered = 0;
    while let Some(mut output) = shard.advance(LATER) {
        // On a paced link, a burst is one frame.
        let frame = output.frames.pop(&shard.env.pool).unwrap();
        let mut bytes = shard.env.pool.bytes(&frame).to_vec();
        shard.env.pool.free(frame);
        match output.io_port {
            0..9 => delivered += 1,
            io_port => {
                let entry = meddle(peer_of(io_port), &mut bytes);
                inject(&mut shard, entry, &bytes);
            }
        }
    }
    (shard, delivered)
}

#[test]
fn a_host_cannot_pause_its_link_or_speak_to_a_decoder() {
    let mut seen = Vec::new();
    let (shard, delivered) = meddled(Drain::Xor, |io_port, frame| {
        seen.push(frame.clone());
        io_port
    });
    let counters = &shard.env.counters;
    assert!(
        delivered == 400 && counters.coded_packets > 0 && counters.pause_frames > 0,
        "{counters:?}"
    );

    // A packet with a priority tag is one that any host may send.
    let packets: Vec<_> =
        seen.extract_if(.., |frame| frame[16..18] == [8, 0] && frame[12] == 0x81).collect();
    let tables = tables(|_| {});
    let mut shard = Shard::new(&tables, &Mechanisms::default(), 0, &[], |_| None).unwrap();
    shard.inject_one(Time::ZERO, 0, [packets[0].len(); 2], |frame| {
        frame.copy_from_slice(&packets[0])
    });
    assert!(shard.advance(LATER).is_some());

    let mut shard = Shard::new(&tables, &Mechanisms::default(), 0, &[], |_| None).unwrap();
    for bytes in &seen {
        shard.inject_one(Time::ZERO, 0, [bytes.len(); 2], |frame| frame.copy_from_slice(bytes));
    }
    assert!(shard.advance(LATER).is_none() && shard.is_empty());
    let snapshot = super::snapshot::RawSnapshot::of(&shard).summarise();
    assert_eq!(snapshot.fabric.counters.drops[DropReason::Unsupported], seen.len() as u64);
    assert!(
        snapshot.links.iter().all(|link| link.packets + link.control_frames + link.paused_ns == 0)
    );
}

#[test]
fn a_clock_that_is_put_forward_ends_only_one_hello_interval() {
    let tables = tables(|settings| settings.live = Some(ENGINE_LAG));
    let mut shard = Shard::new(&tables, &Mechanisms::default(), 0, &[], |_| None).unwrap();
    let after_stall = Time::millis(1000);
    shard.env.now = after_stall;
    assert!(shard.advance(after_stall).is_none() && shard.now() == after_stall);
    let ports = shard.ports().count() as u64;
    assert!((1..=ports).contains(&shard.counters().hello_frames) && !shard.has_link_change());
}

proptest! {
    #![proptest_config(seeded(48))]

    /// Frames between routers are cut short, have a header byte changed, or come in at any port.
    #[test]
    fn damaged_frames_cause_no_panic_and_no_endless_work(
        harms in prop::collection::vec((0..40u8, 12..64usize, any::<u8>()), 500),
        segments: bool,
    ) {
        let mut harms = harms.into_iter();
        let (shard, delivered) = meddled(if segments { Drain::Segment } else { Drain::Xor }, |io_port, frame| match harms.next() {
            Some((0, len, _)) => {
                frame.truncate(len);
                io_port
            }
            Some((1..5, at, byte)) => {
                frame.get_mut(at).into_iter().for_each(|old| *old = byte);
                io_port
            }
            Some((5, _, other)) => 9 + usize::from(other) % 36,
            _ => io_port,
        });
 prop_assert!(delivered <= 400 && shard.env.counters.drops.total() > 0);
        prop_assert_eq!(shard.next_event(), Time::NEVER);
    }
}
