//! Frames as they are on the wire.

use std::net::Ipv4Addr;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, recv};
use serde_json::{Value, json};

use super::Bed;
use crate::netns::Netns;
use crate::support::number;
use crate::wire::{Udp, Wire};
use crate::{BACKENDS, machine};

pub(super) const FIXED: &str = "neighbor = [{ address = '198.18.0.2', mac = '02:00:00:00:00:99' },\
    { address = '198.18.1.2', mac = '02:00:00:00:01:99' }]";
pub(super) const UDP: Udp = Udp {
    mac: [2, 0, 0, 0, 0, 1],
    from: (Ipv4Addr::new(198, 18, 0, 2), 7),
    to: Ipv4Addr::new(198, 18, 1, 2),
    class: 0,
    ttl: 64,
    len: 100,
};

pub(super) fn wires(bed: &Bed) -> [Wire; 2] {
    bed.hosts.each_ref().map(|host| Wire::open(host, "eth0", true))
}

/// Returns the next frame, but for those by which the router greets an IPv6 link.
#[track_caller]
pub(super) fn next(wire: &Wire) -> Vec<u8> {
    set_socket_timeout(&wire.0, Timeout::Recv, Some(Duration::from_secs(30))).unwrap();
    let mut frame = [0; 2048];
    let (len, _) = recv(&wire.0, &mut frame[..], RecvFlags::empty()).expect("a frame should come");
    if frame.starts_with(&[0x33, 0x33]) { next(wire) } else { frame[..len].to_vec() }
}

/// A packet of a `class` whose source port is its `number`.
fn numbered(class: u8, number: usize, len: usize) -> Vec<u8> {
    Udp { class, from: (UDP.from.0, number as u16), len, ..UDP }.frame()
}

pub(super) fn pause(class: usize, quanta: u16) -> Vec<u8> {
    let mut frame = vec![1, 0x80, 0xc2, 0, 0, 1, 2, 0, 0, 0, 0, 1, 0x88, 8, 1, 1, 0, 1 << class];
    frame.resize(60, 0);
    frame[18 + 2 * class..][..2].copy_from_slice(&quanta.to_be_bytes());
    frame
}

/// Returns once the router has read all that was sent to it by this `port`: it answers ARP next.
pub(super) fn settle(wire: &Wire, port: u8) {
    let asker = [2, 0, 0, 0, port, 0x99];
    let start = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    let (from, to) = ([198, 18, port, 2], [198, 18, port, 1]);
    wire.send(&[&[0xff; 6][..], &asker, &start, &asker, &from, &[0; 6], &to].concat());
    assert_eq!(next(wire)[12..14], [8, 6]);
}

fn drops(stats: &Value) -> Value {
    stats["drops"]
        .as_object()
        .unwrap()
        .clone()
        .into_iter()
        .filter(|(_, count)| count != 0)
        .collect()
}

#[test]
fn each_frame_is_forwarded_answered_or_counted_alike_on_both_backends() {
    let Some(_machine) = machine(&["ip"]) else { return };
    let good = UDP.frame();
    let tagged = |tags: &[u8]| [&good[..12], tags, &good[12..]].concat();
    let frames = [
        tagged(&[0x81, 0, 0x60, 0]),
        tagged(&[0x81, 0, 0, 100]),
        tagged(&[0x88, 0xa8, 0, 0, 0x81, 0, 0, 0]),
        Udp { ttl: 1, ..UDP }.frame(),
        Udp { mac: [2, 0, 0, 0, 0, 7], ..UDP }.frame(),
        Udp { mac: [0xff; 6], ..UDP }.frame(),
        Udp { to: Ipv4Addr::new(10, 0, 0, 1), ..UDP }.frame(),
        good[..50].to_vec(),
        pause(3, 9),
        good.clone(),
    ];
    let outcomes = BACKENDS.map(|backend| {
        let bed = Bed::bare([""; 2], false);
        let (router, [near, far]) = (bed.start(backend, FIXED), wires(&bed));
        frames.iter().for_each(|frame| near.send(frame));
        let sent = [next(&far), next(&far), next(&near), next(&near)];
        settle(&near, 0);
        (sent, drops(&router.stop()))
    });
    assert_eq!(outcomes[0], outcomes[1]);
    let (sent, drops) = &outcomes[0];
    let expected = Udp { ttl: 63, ..UDP }.frame();
    assert_eq!((&sent[0], &sent[1][12..]), (&sent[1], &expected[12..]));
    assert_eq!([sent[2][34], sent[3][34]], [11, 3]);
    let reasons = json!({"no_route": 1, "martian": 1, "other_host": 1, "ttl": 1, "malformed": 1, "unsupported": 3});
    assert_eq!(drops, &reasons);
}

#[test]
fn a_pause_is_obeyed_and_passed_on_and_nothing_is_lost() {
    let Some(_machine) = machine(&["ip"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::bare([""; 2], false);
        let top = format!("{FIXED}\nflow_control = {{ kind = 'pfc', xoff = '10kB' }}");
        // At this rate the pause lasts for half a minute.
        let router = bed.router.router(&Bed::config(backend, &top, "rate = '1Mbit'"));
        let [near, far] = wires(&bed);
        far.send(&pause(3, u16::MAX));
        settle(&far, 1);
        (0..200).for_each(|number| near.send(&numbered(3, number, 100)));
        near.send(&numbered(0, 0, 100));
        assert_eq!((next(&near), next(&far)[15]), (pause(3, u16::MAX), 0));

        far.send(&pause(3, 0));
        (0..200).for_each(|number| assert_eq!(next(&far)[34..], numbered(3, number, 100)[34..]));
        while next(&near) != pause(3, 0) {}
        assert_eq!(drops(&router.stop()), json!({}));
    }
}

#[test]
fn a_hundred_ringfuls_pass_intact_though_queues_outgrow_the_umem() {
    const RING: usize = 128;
    let Some(_machine) = machine(&["ip"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::bare([""; 2], false);
        let top =
            format!("{FIXED}\nring = {RING}\nflow_control = {{ kind = 'pfc', xoff = '9MB' }}");
        let router = bed.router.router(&Bed::config(backend, &top, "rate = '5Mbit'"));
        let [near, far] = wires(&bed);
        let frame = |number| numbered(3, number, 60 + number % 9);
        for ringful in 0..100 {
            far.send(&pause(3, u16::MAX));
            settle(&far, 1);
            (1..RING).for_each(|index| near.send(&frame(ringful * RING + index)));
            settle(&near, 0);
        }
        far.send(&pause(3, 0));
        for number in (0..100 * RING).filter(|number| number % RING > 0) {
            assert_eq!(next(&far)[26..], frame(number)[26..]);
        }
        assert_eq!(drops(&router.stop()), json!({}));
    }
}

#[test]
fn a_source_gives_packets_int_with_its_own_hop() {
    let Some(_machine) = machine(&["ip"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::bare([""; 2], false);
        let config = Bed::config(backend, FIXED, "").replace("'in0'", "'in0'\nint = 'source'");
        let (router, [near, far]) = (bed.router.router(&config), wires(&bed));
        near.send(&UDP.frame());
        let frame = next(&far);
        assert_eq!(
            (&frame[36..38], &frame[42..46]),
            (&9555u16.to_be_bytes()[..], &[0x18, 7, 0, 17][..])
        );
        assert_eq!(
            (&frame[58..66], &frame[74..]),
            (&[198, 18, 0, 1, 0, 0, 0, 1][..], &UDP.frame()[34..])
        );
        assert_eq!(number(&router.stop()["ports"][1], "bytes"), 140.0);
    }
}

#[test]
fn a_backlog_waits_for_the_next_router_also_on_a_link_without_a_rate() {
    const COUNT: usize = 1200;
    let Some(_machine) = machine(&["chrt", "ip"]) else { return };
    let (bed, beyond) = (Bed::bare([""; 2], false), Netns::new(false));
    bed.hosts[1].join("out0", &beyond, "eth0", "");
    bed.hosts[1].run("ip link set eth0 address 02:00:00:00:01:99");
    let route = "route = [{ to = 'default', via = '198.18.1.2' }]";
    let first =
        bed.start("auto", &format!("{FIXED}\n{route}\nflow_control.kind = 'pfc'\ncpus = [0]"));
    // On the same core and at a higher priority, it runs as soon as a frame comes for it.
    let second = bed.hosts[1].router(
        "cpus = [0]\nflow_control = { kind = 'pfc', xoff = '10kB' }\n\
         neighbor = [{ address = '198.18.2.2', mac = '02:00:00:00:02:99' }]\n\
         port = [{ interface = 'eth0', address = '198.18.1.2/24' },\
                 { interface = 'out0', address = '198.18.2.1/24', rate = '10Mbit' }]",
    );
    bed.hosts[1].run(&format!("chrt --all-tasks --fifo --pid 1 {}", second.process.0.id()));
    let (near, far) = (Wire::open(&bed.hosts[0], "eth0", false), Wire::open(&beyond, "eth0", true));
    let frame = Udp { to: Ipv4Addr::new(198, 18, 2, 2), len: 1500, ..UDP }.frame();
    (0..COUNT).for_each(|_| near.send(&frame));
    (0..COUNT).for_each(|_| drop(next(&far)));
    let [first, second] = [first.stop(), second.stop()];
    assert_eq!([drops(&first), drops(&second)], [json!({}), json!({})]);
    assert!(number(&second["ports"][1], "queue_bytes.max") < 300.0 * 1500.0, "{second}");
}
