//! A standalone router on drivers that complete late.

use std::sync::{Arc, mpsc};

use xorfabric_control::RouterFile;
use xorfabric_proto::wire::ethernet::{self, UNTAGGED_LEN};
use xorfabric_proto::wire::pfc::Pause;
use xorfabric_proto::wire::udp::Datagram;
use xorfabric_proto::{Rate, Time};

use super::io_port::IoPort;
use super::shared_port::SharedPort;
use crate::engine::router_stats::{RouterPart, RouterStats};
use crate::engine::shard::Shard;
use crate::engine::wires::Output;
use crate::pool::Pool;
use crate::port::{BATCH, LateDriver, Rings};

const MAC: [u8; 6] = [2; 6];

/// A router whose one port sends back all that it receives, so that its pauses meet its own packets.
struct Harness {
    shard: Shard,
    port: IoPort,
    driver: LateDriver,
    pauses: mpsc::Receiver<u16>,
    sent: u16,
}

impl Harness {
    fn new() -> Self {
        let file = "flow_control = { kind = 'pfc', xoff = '200kB' }\nport = [{ interface = 'a', address = '198.18.0.1/24' }]\n\
            neighbor = [{ address = '198.18.0.3', mac = '04:00:00:00:00:03' }]";
        let table = toml::from_str::<RouterFile>(file).unwrap().table(&[(MAC, 1500)]).unwrap();
        let ((driver, socket), (sender, pauses)) = (LateDriver::new(), mpsc::channel());
        let express = Box::new(move |frame: &[u8]| {
            sender.send(Pause::of_frame(frame).unwrap().quanta[0]).is_ok()
        });
        let shared = SharedPort::new(express, table.common.pause_encoding, Rate::UNLIMITED, 1);
        let shard = Shard::standalone(&table, 0, Pool::new(4096, 128, 1518).unwrap());
        Self {
            shard,
            port: IoPort::standalone(socket, Arc::new(shared), 0),
            driver,
            pauses,
            sent: 0,
        }
    }

    /// Lets so many numbered `frames` of 1000 bytes arrive, and does what a turn of the engine does.
    fn turn(&mut self, frames: usize) {
        for _ in 0..frames {
            self.sent += 1;
            let [source, destination] =
                [2, 3].map(|host| (u32::from_be_bytes([198, 18, 0, host]), self.sent));
            self.shard.inject_one(Time::ZERO, 0, [1000; 2], |frame| {
                ethernet::emit_addresses(frame, MAC, [4; 6]);
                ethernet::emit_untagged(frame, ethernet::IPV4);
                Datagram { source, destination, ttl: 64, ..Default::default() }
                    .emit(&mut frame[UNTAGGED_LEN..]);
            });
        }
        let end = self.shard.env.now + Time::micros(10);
        while let Some(Output { frames, .. }) = self.shard.advance(end) {
            self.port.send(&mut self.shard, 0, frames);
            self.port.socket.0.flush(&mut self.shard.env.pool);
        }
        self.port.retry(&mut self.shard, 0, end);
    }
}

#[test]
fn packets_wait_in_the_router_and_its_pauses_wait_for_none_of_them() {
    let mut harness = Harness::new();
    for _ in 0..40 {
        harness.turn(10);
        assert!(harness.driver.run() <= BATCH);
    }
    let stats = RouterStats::of(vec![RouterPart::of(&harness.shard)]);
    assert!(stats.ports[0].queue_bytes.max >= Some((400 - 2 * BATCH as u64) * 1000), "{stats:?}");
    assert!(harness.pauses.try_iter().eq([u16::MAX]));

    let mut numbers = Vec::new();
    for _ in 0..100 {
        let frames = harness.driver.complete(7);
        numbers.extend(frames.iter().map(|frame| u16::from_be_bytes([frame[34], frame[35]])));
        harness.turn(0);
        assert!(harness.driver.run() <= BATCH);
    }
    assert!(numbers.into_iter().eq(1..=400) && harness.pauses.try_iter().eq([0]));
    assert_eq!(harness.shard.counters().drops.total(), 0);
}
