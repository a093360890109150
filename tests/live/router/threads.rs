//! A router with a thread for each group of receive queues.

use std::collections::BTreeMap;

use super::Bed;
use super::frames::{FIXED, UDP, next, pause, wires};
use crate::service::eventually;
use crate::support::{finish, number};
use crate::wire::{Udp, Wire};
use crate::{BACKENDS, machine};

const QUEUES: [&str; 2] = ["numrxqueues 4 numtxqueues 4"; 2];
const FLOWS: u16 = 32;

/// Returns the packet of a `flow` in class 3 that has this `number`.
fn packet(flow: u16, number: u8) -> Vec<u8> {
    let mut frame = Udp { class: 3, from: (UDP.from.0, flow), len: 1000, ..UDP }.frame();
    frame[50] = number;
    frame
}

#[test]
fn all_threads_obey_one_pause_and_pause_the_sender_and_keep_each_flows_order() {
    let Some(_machine) = machine(&["ip"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::bare(QUEUES, false);
        // At this rate a pause lasts for half a minute.
        let top = format!("threads = 2\n{FIXED}\nflow_control = {{ kind = 'pfc', xoff = '40kB' }}");
        let config = Bed::config(backend, &top, "rate = '1Mbit'");
        let ([near, far], router) = (wires(&bed), bed.router.router(&config));
        far.send(&pause(3, u16::MAX));
        // The answer to a request that follows the pause shows that it has been read.
        super::frames::settle(&far, 1);
        std::thread::sleep(std::time::Duration::from_millis(200));
        let sender = Wire::by_flow(&bed.hosts[0], "eth0");
        (0..6).for_each(|number| (0..FLOWS).for_each(|flow| sender.send(&packet(flow, number))));
        while next(&near)[12..] != pause(3, u16::MAX)[12..] {}
        super::frames::settle(&far, 1);

        far.send(&pause(3, 0));
        let mut numbers = BTreeMap::<_, Vec<_>>::new();
        for frame in (0..6 * FLOWS).map(|_| next(&far)) {
            numbers.entry([frame[34], frame[35]]).or_default().push(frame[50]);
        }
        assert!(
            numbers.values().all(|own| own[..] == [0, 1, 2, 3, 4, 5]),
            "{backend}: {numbers:?}"
        );
        while next(&near)[12..] != pause(3, 0)[12..] {}
        let stats = router.stop();
        let out = &stats["ports"][1];
        assert_eq!(
            [number(out, "packets"), number(&out["lanes"][0], "pauses_received")],
            [192.0, 1.0],
            "{stats}"
        );
        // No thread has had all packets, and together they have kept to the port's rate.
        assert!(number(out, "queue_bytes.max") < 185e3, "{backend}: {stats}");
        assert!(
            number(&stats, "elapsed_ns") - number(out, "paused_ns") > 188.0 * 8192e3,
            "{backend}: {stats}"
        );
    }
}

#[test]
fn each_thread_learns_of_neighbors_whichever_hears_them() {
    let Some(_machine) = machine(&["ethtool", "ip", "iperf3", "ping"]) else { return };
    for backend in BACKENDS {
        let bed = Bed::with_hosts(QUEUES);
        let router = bed.start(backend, "threads = 2");
        for far in ["198.18.1.2", "2001:2:1::2"] {
            assert!(super::hosts::transfer(&bed, far, "--parallel 16") > 0.0);
        }
        assert!(eventually(
            || finish(&mut bed.hosts[0].command("ping -c 1 -W 1 198.18.0.1")).code == Some(0)
        ));
        let stats = router.stop();
        assert_eq!(number(&stats, "drops.no_neighbor"), 0.0, "{stats}");
    }
    let one_queue = Bed::bare(["numrxqueues 1"; 2], false);
    let (mut command, _file) =
        one_queue.router.router_command(&Bed::config("af_xdp", "threads = 2", ""), "");
    assert!(finish(&mut command).with_code(1).stderr.contains("ethtool -L in0 combined 2"));
}
