//! What all plots share: their frame, colours and legend, and their data as CSV.

use std::io;
use std::rc::Rc;

use maud::{Markup, html};
use serde_json::{Map, Value};

use crate::files::{inert, label_for};
use crate::results::columns::{varied_cell, varied_name};

pub(super) const WIDTH: f64 = 640.0;
pub(super) const INK: &str = "#222";
/// Okabe and Ito's colours, which the colour-blind can tell apart, with grey for their yellow.
pub(super) const COLOURS: [&str; 8] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888"];
/// The assumed width of a character in pixels. No font is measured; this is on the wide side for a font of 12 pixels.
const CHARACTER: f64 = 6.8;
const LEGEND_ROW: f64 = 18.0;
/// The factor by which the title is wider than other text.
const TITLE_SCALE: f64 = 1.3;
const KEY: f64 = 30.0;

pub(super) struct Figure {
    /// The base name of the figure's files. It has only letters, digits, `-` and `_`.
    pub(super) name: String,
    pub(super) svg: Markup,
    pub(super) header: Vec<String>,
    pub(super) rows: Vec<Row>,
}

/// A row of a figure's CSV. Its cells are in the order of these fields.
pub(super) struct Row {
    pub(super) words: Vec<String>,
    pub(super) numbers: Vec<Option<f64>>,
    /// The varied values. All rows of a figure have the same keys.
    pub(super) varied: Rc<Map<String, Value>>,
}

impl Figure {
    pub(super) fn csv(&self) -> io::Result<Vec<u8>> {
        let keys: Vec<_> =
            self.rows.first().into_iter().flat_map(|row| row.varied.keys()).collect();
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(
            self.header
                .iter()
                .cloned()
                .chain(keys.iter().map(|key| varied_name(key, &self.header))),
        )?;
        for Row { words, numbers, varied } in &self.rows {
            let numbers =
                numbers.iter().map(|number| number.map(|n| n.to_string()).unwrap_or_default());
            let values =
                keys.iter().map(|&key| varied.get(key).map(varied_cell).unwrap_or_default());
            writer
                .write_record(words.iter().map(|word| inert(word)).chain(numbers).chain(values))?;
        }
        writer.into_inner().map_err(|error| error.into_error())
    }
}

/// Returns the form that a `name` from a scenario has in the names of files.
pub(super) fn slug(name: &str) -> String {
    label_for(name, "_-", 48)
}

/// The layout of a plot of horizontal bars, each with its label on the left.
#[derive(Clone, Copy)]
pub(super) struct Bars<'a> {
    labels: &'a [String],
    /// The x at which the bars start, and the x at which the longest ends.
    pub(super) left: f64,
    pub(super) right: f64,
}

impl<'a> Bars<'a> {
    const MOST: usize = 24;
    const TOP: f64 = 34.0;
    const ROW: f64 = 26.0;
    const WIDEST_LABEL: f64 = 280.0;

    pub(super) fn new(labels: &'a [String]) -> Self {
        let widest =
            labels.iter().take(Self::MOST).map(|label| text_width(label)).fold(0.0, f64::max);
        Self { labels, left: 20.0 + widest.min(Self::WIDEST_LABEL), right: WIDTH - 72.0 }
    }

    /// Draws each label, and lets `bar` draw the bar with that index, whose top is at this y.
    pub(super) fn draw(self, bar: impl Fn(usize, f64) -> Markup) -> Markup {
        html! { @for (index, label) in self.labels.iter().take(Self::MOST).enumerate() {
            @let y = Self::TOP + index as f64 * Self::ROW;
            text x=(px(self.left - 8.0)) y=(y + 14.0) text-anchor="end" { (fitted(label, Self::WIDEST_LABEL)) }
            (bar(index, y))
        } }
    }

    /// Returns the width and the height of the plot.
    pub(super) fn size(self) -> [f64; 2] {
        [WIDTH, Self::TOP + self.labels.len().min(Self::MOST) as f64 * Self::ROW + 4.0]
    }

    /// Returns the legend's key that counts the bars which are not drawn, if there are any.
    pub(super) fn left_out(self) -> Option<(Markup, String)> {
        let count = self.labels.len().saturating_sub(Self::MOST);
        (count > 0).then(|| (html! {}, format!("and {count} more in the CSV")))
    }
}

/// Rounds a coordinate to a tenth of a pixel.
pub(super) fn px(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

pub(super) fn text_width(text: &str) -> f64 {
    let scale = |c: char| match c {
        'M' | 'W' | 'm' | 'w' | '@' | '%' => 1.7,
        'a'..='z' | ' ' | '.' | ',' => 0.95,
        _ if c.is_ascii() => 1.25,
        _ => 1.8,
    };
    text.chars().map(scale).sum::<f64>() * CHARACTER
}

/// Returns `text` shortened to fit `width` pixels, with its middle left out if need be.
pub(super) fn fitted(text: &str, width: f64) -> String {
    let most = (width / CHARACTER * 1.1) as usize;
    let mut shorter = (3..=most).rev().map(|most| shortened(text, most));
    shorter.find(|text| text_width(text) <= width).unwrap_or_default()
}

/// Returns `text` in at most `most` characters, and without any that XML forbids.
fn shortened(text: &str, most: usize) -> String {
    let all: Vec<_> = text
        .chars()
        .filter(|&c| !c.is_control() && !matches!(c, '\u{fffe}' | '\u{ffff}'))
        .collect();
    match all.len() > most {
        true => {
            all[..most / 2].iter().chain(&['…']).chain(&all[all.len() - (most - 1) / 2..]).collect()
        }
        false => all.into_iter().collect(),
    }
}

/// Returns a whole SVG: its `title`, a `body` that ends at this `height`, and below that a legend. Each of the legend's
/// `keys` is drawn from (0, 0) to (24, 0).
pub(super) fn frame(
    title: &str,
    [width, height]: [f64; 2],
    body: Markup,
    keys: Vec<(Markup, String)>,
) -> Markup {
    let (mut x, mut y) = (12.0, height + LEGEND_ROW / 2.0);
    let bottom = if keys.is_empty() { 0.0 } else { LEGEND_ROW };
    let mut place = |(key, label): (Markup, String)| {
        let label = fitted(&label, width - 24.0 - KEY);
        let needed = KEY + text_width(&label) + 12.0;
        if x + needed > width && x > 12.0 {
            (x, y) = (12.0, y + LEGEND_ROW);
        }
        x += needed;
        html! { g transform={ "translate(" (px(x - needed)) " " (px(y)) ")" } { (key) text x=(KEY) y="4" { (label) } } }
    };
    let legend: Vec<_> = keys.into_iter().map(&mut place).collect();
    let (height, title) = (px(y + bottom), fitted(title, (width - 24.0) / TITLE_SCALE));
    html! {
        svg xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 " (width) " " (height) } width=(width) height=(height)
            role="img" aria-label=(title) font-family="Helvetica, Arial, sans-serif" font-size="12" fill=(INK) {
            rect width=(width) height=(height) fill="#fff" {}
            text x="12" y="20" font-size="14" font-weight="bold" { (title) }
            (body)
            @for key in legend { (key) }
        }
    }
}
