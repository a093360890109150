//! Where the tail went: a bar for each run, split by what the time was spent on.

use maud::html;

use super::figure::{COLOURS, Figure, WIDTH, fitted, frame, px, text_width};
use crate::journey::{Parts, Tail};
use crate::units;

const MOST_BARS: usize = 24;
const ROW: f64 = 26.0;
const TOP: f64 = 34.0;
/// For each part, the index of its fill in `COLOURS`, and the colour of text on that fill.
const PAINTS: [(usize, &str); 6] =
    [(5, "#000"), (0, "#fff"), (1, "#fff"), (3, "#000"), (2, "#fff"), (7, "#fff")];
const WIDEST_LABEL: f64 = 280.0;

/// Draws a labelled bar for each of the `tails`. All bars have the same length, and each has its latency beside it.
pub(super) fn draw(name: String, title: &str, tails: &[(String, &Tail)]) -> Option<Figure> {
    let shown = &tails[..tails.len().min(MOST_BARS)];
    let widest =
        shown.iter().map(|(label, _)| text_width(label).min(WIDEST_LABEL)).reduce(f64::max)?;
    let (left, right) = (20.0 + widest, WIDTH - 72.0);
    let bar = |(row, (label, tail)): (usize, &(String, &Tail))| {
        let (y, parts, mut x) =
            (TOP + row as f64 * ROW, tail.parts.all().map(|part| part as f64), left);
        let total = parts.iter().sum::<f64>().max(1.0);
        html! {
            text x=(px(left - 8.0)) y=(y + 14.0) text-anchor="end" { (fitted(label, WIDEST_LABEL)) }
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
    let body = html! { @for bar in shown.iter().enumerate().map(bar) { (bar) } };
    let key = |((_, words), (colour, _)): ((_, &str), (usize, _))| {
        (html! { rect y="-6" width="24" height="12" fill=(COLOURS[colour]) {} }, words.into())
    };
    let mut keys: Vec<_> = Parts::NAMES.into_iter().zip(PAINTS).map(key).collect();
    keys.extend(
        (tails.len() > MOST_BARS)
            .then(|| (html! {}, format!("and {} more in the CSV", tails.len() - MOST_BARS))),
    );

    let columns = Parts::NAMES.map(|(name, _)| format!("{name}_ns"));
    let row = |(label, tail): &(String, &Tail)| {
        let hop = [tail.worst_hop.from, tail.worst_hop.to].map(String::from);
        let numbers = [tail.packets as u64, tail.latency_ns].into_iter().chain(tail.parts.all());
        (
            [label.clone()].into_iter().chain(hop).collect(),
            numbers.map(|number| Some(number as f64)).collect(),
        )
    };
    Some(Figure {
        name,
        svg: frame(title, [WIDTH, TOP + shown.len() as f64 * ROW + 4.0], body, keys),
        header: ["series", "worst_from", "worst_to", "packets", "latency_ns"]
            .map(String::from)
            .into_iter()
            .chain(columns)
            .collect(),
        rows: tails.iter().map(row).collect(),
    })
}
