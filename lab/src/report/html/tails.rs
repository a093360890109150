//! Where the tail went: a bar for each run, split by what the time was spent on.

use maud::html;

use super::figure::{Bars, COLOURS, Figure, Row, frame, px};
use super::saved::Run;
use crate::journey::{Parts, Tail};
use crate::units;

/// For each part, the index of its fill in `COLOURS`, and the colour of text on that fill.
const PAINTS: [(usize, &str); 6] =
    [(5, "#000"), (0, "#fff"), (1, "#fff"), (3, "#000"), (2, "#fff"), (7, "#fff")];
/// The tail of one run.
pub(super) struct Bar<'a> {
    pub(super) label: String,
    pub(super) tail: &'a Tail,
    pub(super) run: &'a Run,
}

/// Draws a labelled bar for each of the `tails`. All bars have the same length, and each has its latency beside it.
pub(super) fn draw(name: String, title: &str, tails: &[Bar]) -> Option<Figure> {
    tails.first()?;
    let labels: Vec<_> = tails.iter().map(|bar| bar.label.clone()).collect();
    let bars = Bars::new(&labels);
    let Bars { left, right, .. } = bars;
    let bar = |index: usize, y: f64| {
        let tail = tails[index].tail;
        let parts = tail.parts.all().map(|part| part as f64);
        let total = parts.iter().sum::<f64>().max(1.0);
        let mut x = left;
        html! {
            @for (nanos, (colour, ink)) in parts.into_iter().zip(PAINTS).filter(|part| part.0 > 0.0) {
                @let width = nanos / total * (right - left);
                @let start = { x += width; x - width };
                rect x=(px(start)) y=(y) width=(px(width)) height="20" fill=(COLOURS[colour]) stroke="#fff" stroke-width="0.5" {}
                @if width > 30.0 {
                    text x=(px(start + width / 2.0)) y=(y + 14.0) text-anchor="middle" fill=(ink) { (format!("{:.0}%", nanos / total * 100.0)) }
                }
            }
            text x=(right + 8.0) y=(y + 14.0) font-weight="bold" { (units::time(tail.latency_ns).replace("us", "µs")) }
        }
    };
    let body = bars.draw(bar);
    let key = |((_, words), (colour, _)): ((_, &str), (usize, _))| {
        (html! { rect y="-6" width="24" height="12" fill=(COLOURS[colour]) {} }, words.into())
    };
    let mut keys: Vec<_> = Parts::NAMES.into_iter().zip(PAINTS).map(key).collect();
    keys.extend(bars.left_out());

    let columns = Parts::NAMES.map(|(name, _)| format!("{name}_ns"));
    let row = |Bar { label, tail, run }: &Bar| {
        let hop = [tail.worst_hop.from, tail.worst_hop.to].map(String::from);
        let numbers = [tail.packets as u64, tail.latency_ns].into_iter().chain(tail.parts.all());
        Row {
            words: [label.clone()].into_iter().chain(hop).collect(),
            numbers: numbers.map(|number| Some(number as f64)).collect(),
            varied: run.varied.clone().into(),
        }
    };
    Some(Figure {
        name,
        svg: frame(title, bars.size(), body, keys),
        header: ["series", "worst_from", "worst_to", "packets", "latency_ns"]
            .map(String::from)
            .into_iter()
            .chain(columns)
            .collect(),
        rows: tails.iter().map(row).collect(),
    })
}
