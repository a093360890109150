//! One run in virtual time.

use xorfabric_dataplane::Simulation;
use xorfabric_proto::wire::ip::UDP_LEN;
use xorfabric_proto::wire::ipv4::Packet;
use xorfabric_proto::{HostId, Time};

use super::fidelity::Fidelity;
use super::result::{Measured, Mode};
use crate::console::Progress;
use crate::fabric::EngineInUse;
use crate::traffic::{Schedule, Tally, probe};
use crate::{Case, Error};

/// Progress is shown, and Ctrl-C noticed, after this many steps.
const STEPS_PER_LOOK: usize = 4096;

pub(super) fn run(case: &Case, progress: &Progress) -> Result<Measured, Error> {
    let (scenario, tables, streams) = (&case.scenario, &case.plan.tables, &case.streams[..]);
    let window = scenario.warmup..scenario.duration;
    let mut fabric = Simulation::new(tables, probe::stream_of, streams.len(), window.clone())
        .map_err(Error::during("reserve memory for the simulation"))?
        .with_daemon(case.daemon());
    let mut tally = Tally::new(streams, tables.adapters.len(), window);

    progress.stage("sending")?;
    for (step, probe) in Schedule::new(streams, scenario.seed).enumerate() {
        fabric.run_until(probe.due, receiver(&mut tally));
        let stream = &streams[probe.stream];
        fabric.send(probe.from, stream.size, |packet| {
            probe.emit_packet(stream.class, tables.common.host_ttl, packet)
        });
        tally.offer(&probe);
        if step % STEPS_PER_LOOK == 0 {
            progress.advance(probe.due.as_secs() / scenario.duration.as_secs())?;
        }
    }
    fabric.run_until(scenario.duration, receiver(&mut tally));

    progress.stage("draining")?;
    let deadline = scenario.duration + scenario.drain_timeout;
    for step in 0.. {
        let next = fabric.next_event().min(deadline);
        if fabric.is_empty() {
            break;
        }
        fabric.run_until(next, receiver(&mut tally));
        if next == deadline {
            break;
        } else if step % STEPS_PER_LOOK == 0 {
            progress.advance(1.0)?;
        }
    }

    let snapshot = fabric.snapshot();
    Ok(Measured {
        mode: Mode::Sim,
        engine: EngineInUse::simulated(),
        fidelity: Fidelity::simulated(&snapshot.fabric.counters.drops),
        traffic: tally.finish(&fabric.census()),
        snapshot,
    })
}

/// Plays the kernel of the hosts that receive.
fn receiver(tally: &mut Tally) -> impl FnMut(Time, HostId, &[u8]) {
    |now, host, bytes| {
        if let Some((stream, packet)) = probe::stream_of(bytes).zip(Packet::parse(bytes)) {
            tally.receive(
                now,
                stream,
                packet.source(),
                host,
                packet.payload().get(UDP_LEN..).unwrap_or_default(),
            );
        }
    }
}
