//! Tests of the broadcast timing, in which the test supplies the flows' events.

use std::collections::VecDeque;

use xorfabric_dataplane::{
    FlowEvent,
    FlowEventKind::{self, *},
};
use xorfabric_proto::{FlowId, HostId};

use super::timing::Times;
use super::*;
use crate::workload::{Context, NewFlow, Workload};

/// Times a broadcast in which each flow has the events that `fate` returns for it, 1 ms after its start.
fn measure(mut fate: impl FnMut(&NewFlow) -> &'static [FlowEventKind]) -> Result<Times, Error> {
    let case =
        Source::parse("test".into(), b"topology = { kind='mesh', dims=[4] }", &Default::default())?
            .load(&[])?;
    let group = Group::new(&case, &case.plan.levels.tree("binomial", "h0", None).unwrap())?;
    let task = Task { size: 3000, piece: Some(2000), class: 0, rounds: Some(1), is_live: false };
    let mut timing = Timing::new(&case, &group, task);
    let mut events = VecDeque::<FlowEvent>::new();
    let mut flows = 0;
    while !timing.is_done() {
        let event = events.pop_front();
        assert!(event.is_some() || flows == 0, "the measurement hangs");
        let now = event.map_or(Time::ZERO, |event| event.at);
        let add = &mut |new: NewFlow| {
            flows += 1;
            events.extend(fate(&new).iter().map(|&kind| FlowEvent {
                flow: FlowId(flows),
                kind,
                at: new.start + Time::millis(1),
            }));
            FlowId(flows)
        };
        let context = &mut Context { now, stop: Time::NEVER, add };
        match event {
            Some(event) => timing.on_flow_event(context, event),
            None => timing.start(context),
        }
    }
    timing.finish(0)
}

#[test]
fn one_wrong_byte_counts_against_its_receiver() {
    let times = measure(|flow| {
        if flow.destination.index() == 3 && flow.bytes == 1000 {
            &[Corrupted, Received, Completed]
        } else {
            &[Received, Completed]
        }
    })
    .unwrap();
    assert_eq!((times.receivers_ok, &times.damaged[..]), (2, &[HostId::new(3).into()][..]));
}

#[test]
fn a_completion_may_overtake_its_arrival() {
    let times = measure(|_| &[Completed, Received]).unwrap();
    assert_eq!(
        (times.measured_ns, times.true_ns, times.bytes_by_level),
        (2_000_000, 2_000_000, vec![9000])
    );
}

#[test]
fn a_path_that_passes_only_short_packets_is_given_up() {
    let error = measure(|flow| {
        if flow.destination.index() == 3 && flow.bytes > 1 {
            &[Abandoned]
        } else {
            &[Received, Completed]
        }
    });
    assert!(error.unwrap_err().to_string().contains("cannot reach h3:"));
}
