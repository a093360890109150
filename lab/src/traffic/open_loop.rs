//! The built-in workload: flows that are drawn or listed, and start whatever the fabric does.

use xorfabric_proto::random::Rng;

use super::schedule::Schedule;
use crate::scenario::{Stream, Supply, draw_incast};
use crate::workload::{Context, NewFlow, Workload};

/// The workload of a traffic with `flows`. It adds all the flows when it starts.
pub(super) struct OpenLoop<'a> {
    /// The traffic's number.
    pub(super) index: usize,
    pub(super) stream: &'a Stream,
    pub(super) seed: u64,
}

impl Workload for OpenLoop<'_> {
    fn start(&mut self, context: &mut Context) {
        let Self { index, stream, seed } = *self;
        match stream.flows().map(|flows| &flows.supply) {
            Some(Supply::Listed(all)) => {
                for listed in all {
                    context.add_flow(NewFlow {
                        start: stream.start + listed.start,
                        stop: stream.start + listed.stop,
                        class: listed.class,
                        listed_port: listed.port,
                        ..NewFlow::new(listed.ends[0], listed.ends[1], listed.bytes)
                    });
                }
            }
            Some(Supply::Drawn(cdf)) => {
                let [mut sizes, mut targets] =
                    [2, 3].map(|purpose| Rng::new(seed, &stream.name, u64::MAX - purpose));
                let mut add = |from, to, start| {
                    context.add_flow(NewFlow {
                        start,
                        ..NewFlow::new(from, to, cdf.size_at(sizes.fraction()))
                    })
                };
                if let Some(fan_in) = stream.fan_in {
                    for incast in Schedule::of_incasts(index, stream, seed) {
                        let (sources, to) = draw_incast(&stream.senders, fan_in, &mut targets);
                        sources.into_iter().for_each(|from| _ = add(from, to, incast.due));
                    }
                } else if stream.bps.is_some() {
                    for arrival in Schedule::of([(index, stream)].into_iter(), seed) {
                        add(arrival.from, arrival.to, arrival.due);
                    }
                } else {
                    for sender in &stream.senders {
                        let target = targets.below(sender.target_count() as u64) as usize;
                        add(sender.host, sender.target(target), stream.start);
                    }
                }
            }
            _ => {}
        }
    }
}
