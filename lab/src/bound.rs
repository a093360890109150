//! `bound`: the delay of each traffic, predicted without running.

use std::fmt;

use serde::{Serialize, Serializer};
use xorfabric_control::{Demand, Pair, Prediction};
use xorfabric_proto::Time;
use xorfabric_proto::wire::ip::Packet;

use crate::Case;
use crate::probe::{MIN_SIZE, Probe};
use crate::results::names::Names;
use crate::scenario::{Arrivals, Sender, Stream};
use crate::{report, units};

/// The most host pairs to predict, since each takes its own calculation. It is twice all pairs of a k = 16 fat-tree.
const MOST_PAIRS: usize = 1 << 21;

/// The predictions for one scenario.
#[derive(Serialize)]
pub struct Bounds<'a> {
    #[serde(serialize_with = "as_map")]
    traffic: Vec<(&'a str, Prediction)>,
}

fn as_map<S: Serializer>(entries: &[(&str, Prediction)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|(name, prediction)| (name, prediction)))
}

impl<'a> Bounds<'a> {
    /// Predicts the delay of each traffic of `case`.
    pub fn new(case: &'a Case) -> Self {
        let streams = &case.streams;
        let pairs: usize =
            streams.iter().flat_map(|stream| &stream.senders).map(Sender::target_count).sum();
        let refusal = if case.plan.deadlock().is_some() {
            Some("the tables can deadlock, as `check` shows".to_owned())
        } else if let Some(other) = streams.iter().find(|stream| !stream.is_packets()) {
            Some(format!("the model is for streams of packets alone, and `{}` is none", other.name))
        } else {
            (pairs > MOST_PAIRS)
                .then(|| format!("{pairs} pairs of hosts are more than the limit of {MOST_PAIRS}"))
        };
        let mut predictions = match refusal {
            Some(_) => vec![
                Prediction {
                    reason: refusal,
                    fixed_ns: None,
                    mean_ns: None,
                    p99_ns: None,
                    p999_ns: None,
                    p99_by_hop_ns: None,
                    busiest_link: None,
                    highest_load: None,
                    caveat: None
                };
                streams.len()
            ],
            None => {
                let demands = streams
                    .iter()
                    .enumerate()
                    .map(|(index, stream)| demand(index, stream, case.scenario.warmup));
                case.plan.predict(&demands.collect::<Vec<_>>())
            }
        };
        let names = Names::new(&case.plan);
        for prediction in &mut predictions {
            prediction.busiest_link = prediction.busiest_link.map(|ends| names.of_link(ends));
        }
        Self { traffic: streams.iter().map(|stream| &stream.name[..]).zip(predictions).collect() }
    }
}

fn demand(index: usize, stream: &Stream, warmup: Time) -> Demand {
    let class = stream.class.unwrap_or(0);
    let pairs_of = |sender: &Sender| {
        let rate = stream.bps.unwrap_or(0.0) * sender.share
            / (stream.size * 8 * sender.target_count()) as f64;
        let pair = |to| {
            let (from, mut packet) = (sender.host, [0; MIN_SIZE]);
            Probe { stream: index, from, to, sequence: 0, due: Time::ZERO }.emit_packet(
                class,
                1,
                &mut packet,
            );
            let flow_hash = Packet::parse(&packet).map_or(0, |packet| packet.flow_hash());
            Pair { from, to, flow_hash, rate }
        };
        (0..sender.target_count()).map(|target| pair(sender.target(target))).collect::<Vec<_>>()
    };
    let is_poisson = stream.arrivals == Arrivals::Poisson;
    let takes_turns = !is_poisson && stream.senders.iter().any(|sender| sender.target_count() > 1);
    Demand {
        class,
        size: stream.size,
        is_poisson,
        has_bursts: takes_turns || stream.burst.is_some_and(|burst| burst.off > Time::ZERO),
        time: stream.start.max(warmup)..stream.stop,
        start: stream.start,
        pairs: stream
            .senders
            .iter()
            .filter(|_| stream.start < stream.stop)
            .flat_map(pairs_of)
            .collect(),
    }
}

impl fmt::Display for Bounds<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.traffic.is_empty() {
            return writeln!(f, "The scenario has no [[traffic]] to predict.");
        }
        let row = |(name, own): &(&str, Prediction)| {
            let link = own.busiest_link.map(|[from, to]| format!("{from} -> {to}"));
            let load = own.highest_load.map(|load| format!("{:.0}%", load * 100.0));
            let times = [own.fixed_ns, own.mean_ns, own.p99_ns, own.p999_ns]
                .map(|time| time.map(units::time));
            let cells = [Some(name.to_string()), link, load].into_iter().chain(times);
            cells.map(|cell| cell.unwrap_or("-".into())).collect()
        };
        let header =
            ["traffic", "busiest link", "load", "if idle", "mean", "p99 at most", "p99.9 at most"];
        write!(f, "{}", report::table(2, &header, self.traffic.iter().map(row)))?;
        let mut reasons = self
            .traffic
            .iter()
            .filter_map(|(name, own)| Some((name, own.reason.as_ref()?)))
            .peekable();
        reasons.peek().map_or(Ok(()), |_| writeln!(f))?;
        reasons.try_for_each(|(name, reason)| writeln!(f, "{name}: {reason}"))
    }
}
