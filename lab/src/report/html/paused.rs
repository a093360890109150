//! The total paused time: a bar for each run, or for the mean of runs that differ only in their seed.

use maud::html;

use super::figure::{Bars, COLOURS, Figure, Row, frame, px};
use super::saved::Run;
use super::series::{self, Series};
use crate::units;

pub(super) const NAME: &str = "paused-time";

/// Returns the mean over the runs of a `series` of the time for which all links together were paused.
fn paused_ns(series: &Series) -> f64 {
    let links = series.runs.iter().flat_map(|run| &run.links);
    links.map(|link| link.paused_ns as f64).sum::<f64>() / series.runs.len() as f64
}

/// Draws the bars, or returns `None` if no link of any run was paused.
pub(super) fn draw(runs: &[Run]) -> Option<Figure> {
    let all = series::gather(runs.iter(), None, None);
    let labels: Vec<_> = all.iter().map(|series| series.label("the run")).collect();
    let times: Vec<_> = all.iter().map(paused_ns).collect();
    let longest = times.iter().copied().reduce(f64::max).filter(|&longest| longest > 0.0)?;
    let bars = Bars::new(&labels);
    let body = bars.draw(|index, y| {
        let width = times[index] / longest * (bars.right - bars.left);
        html! {
            rect x=(px(bars.left)) y=(y) width=(px(width)) height="20" fill=(COLOURS[0]) {}
            text x=(px(bars.left + width + 8.0)) y=(y + 14.0) font-weight="bold" { (units::time(times[index].round() as u64).replace("us", "µs")) }
        }
    });
    let row = |(index, series): (usize, &Series)| Row {
        words: vec![labels[index].clone()],
        numbers: vec![Some(times[index])],
        varied: series::without_seed(series.runs[0]).into(),
    };
    Some(Figure {
        name: NAME.into(),
        svg: frame(
            "Total paused time, summed over all links",
            bars.size(),
            body,
            bars.left_out().into_iter().collect(),
        ),
        header: ["series", "paused_ns"].map(String::from).into(),
        rows: all.iter().enumerate().map(row).collect(),
    })
}
