//! Charts of lines, in one panel or in several that share their axes.

use std::rc::Rc;

use maud::{Markup, html};
use serde_json::{Map, Value};

use super::axis::{Axis, Scale};
use super::figure::{COLOURS, Figure, INK, Row, WIDTH, fitted, frame, px};

/// The most lines and panels that a chart draws, since more could not be told apart. The CSV has all.
const MOST_LINES: usize = 16;
const MOST_PANELS: usize = 12;
const MOST_FAULTS: usize = 100;
/// The dash patterns. Lines differ in pattern too, so that they survive grey print and show through each other.
const DASHES: [&str; 4] = ["none", "7 3", "2 3", "9 3 2 3"];
/// The left, right, top and bottom edges of a panel's plot area, in pixels.
const AREA: [f64; 4] = [90.0, WIDTH - 32.0, 36.0, 276.0];
/// The height of a panel with its axis, and of its title if it has one.
const PANEL_HEIGHT: f64 = AREA[3] + 44.0;
const PANEL_TITLE: f64 = 14.0;
const PANELS_IN_A_ROW: usize = 2;
/// A line with at most this many points has its points marked.
const FEW_POINTS: usize = 16;
const WARMUP_FILL: &str = "#f3ede0";
const DRAIN_FILL: &str = "#e8eef5";

/// The warnings on a single point.
#[derive(Clone, Copy, Default)]
pub(super) struct Marks {
    /// Its traffic was past saturation.
    pub(super) is_saturated: bool,
    /// Its value is largely due to the machine's lateness.
    pub(super) is_noisy: bool,
    /// It is a percentile of too few samples.
    pub(super) has_few_samples: bool,
}

impl Marks {
    /// Returns the warnings of both.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            is_saturated: self.is_saturated || other.is_saturated,
            is_noisy: self.is_noisy || other.is_noisy,
            has_few_samples: self.has_few_samples || other.has_few_samples,
        }
    }
}

pub(super) struct Point {
    pub(super) at: [f64; 2],
    pub(super) marks: Marks,
    /// The varied values of the runs that the point comes from.
    pub(super) varied: Rc<Map<String, Value>>,
}

pub(super) struct Line {
    /// Lines with the same name have the same colour in all panels.
    pub(super) name: String,
    /// The name with the warnings that belong to the line.
    pub(super) label: String,
    /// The title of the line's panel. It is empty in a chart with only one.
    pub(super) panel: String,
    pub(super) points: Vec<Point>,
}

impl Line {
    /// Returns a line from one run with these `varied` values, with no warning on any point.
    pub(super) fn new(
        label: String,
        varied: &Map<String, Value>,
        points: impl Iterator<Item = [f64; 2]>,
    ) -> Self {
        let varied = Rc::new(varied.clone());
        let points = points.map(|at| Point { at, marks: Marks::default(), varied: varied.clone() });
        Self { name: label.clone(), label, panel: String::new(), points: points.collect() }
    }
}

/// One kind of warning. A chart that has any such point gets a key in its legend and a column in its CSV.
struct Flag {
    column: &'static str,
    legend: &'static str,
    /// The sign that is drawn on the point, as a path relative to it.
    shape: &'static str,
    is_on: fn(&Point) -> bool,
}

const FLAGS: [Flag; 3] = [
    Flag {
        column: "saturated",
        legend: "saturated",
        shape: "m-6 -6l12 12m0 -12l-12 12",
        is_on: |point| point.marks.is_saturated,
    },
    Flag {
        column: "noisy",
        legend: "much of it is the machine's",
        shape: "m-7 0l7 -7l7 7l-7 7z",
        is_on: |point| point.marks.is_noisy,
    },
    Flag {
        column: "few_samples",
        legend: "too few samples for this percentile",
        shape: "m-5.5 -5.5h11v11h-11z",
        is_on: |point| point.marks.has_few_samples,
    },
];

impl Flag {
    fn draw(&self, [x, y]: [f64; 2]) -> Markup {
        html! { path d={ "M" (x) " " (y) (self.shape) } fill="none" stroke=(INK) stroke-width="1.5" {} }
    }
}

/// What a chart over time shows behind its lines. The values are times.
#[derive(Default)]
pub(super) struct Phases {
    /// The end of the warm-up, if there is one.
    pub(super) warmup: Option<f64>,
    /// The start of the drain, if the chart reaches into it.
    pub(super) drain: Option<f64>,
    /// The start of each outage.
    pub(super) faults: Vec<f64>,
}

pub(super) struct Chart {
    pub(super) name: String,
    pub(super) title: String,
    pub(super) axes: [Axis; 2],
    pub(super) lines: Vec<Line>,
    pub(super) phases: Phases,
}

fn stroke(number: usize, path: &str) -> Markup {
    let dashes = DASHES[(number + number / COLOURS.len()) % DASHES.len()];
    html! { path d=(path) fill="none" stroke=(COLOURS[number % COLOURS.len()]) stroke-width="2" stroke-dasharray=(dashes) stroke-linejoin="round" {} }
}

fn dotted(path: &str) -> Markup {
    html! { path d=(path) stroke=(INK) stroke-dasharray="1 3" {} }
}

fn grid([x, y]: &[Scale; 2]) -> Markup {
    let [left, right, top, bottom] = AREA;
    let shade = |label: &Option<String>| if label.is_some() { "#d4d4d4" } else { "#f0f0f0" };
    html! {
        @for (value, label) in &x.ticks {
            @let at = px(left + x.share(*value) * (right - left));
            path d={ "M" (at) " " (top) "V" (bottom) } stroke=(shade(label)) {}
            @if let Some(label) = label { text x=(at) y=(bottom + 16.0) text-anchor="middle" { (label) } }
        }
        @for (value, label) in &y.ticks {
            @let at = px(bottom - y.share(*value) * (bottom - top));
            path d={ "M" (left) " " (at) "H" (right) } stroke=(shade(label)) {}
            @if let Some(label) = label { text x=(left - 6.0) y=(px(at + 4.0)) text-anchor="end" { (label) } }
        }
        path d={ "M" (left) " " (top) "V" (bottom) "H" (right) } fill="none" stroke=(INK) {}
        text x=((left + right) / 2.0) y=(bottom + 34.0) text-anchor="middle" { (x.title) }
        text transform={ "translate(16 " ((top + bottom) / 2.0) ") rotate(-90)" } text-anchor="middle" { (y.title) }
    }
}

impl Phases {
    /// Returns what is drawn behind the lines, and its keys for the legend.
    fn draw(&self, time: &Scale) -> (Markup, Vec<(Markup, String)>) {
        let [left, right, top, bottom] = AREA;
        let x = |at: f64| px(left + time.share(at).min(1.0) * (right - left));
        let spans = [
            self.warmup.map(|end| ([left, x(end)], WARMUP_FILL, "warm-up")),
            self.drain.map(|start| ([x(start), right], DRAIN_FILL, "drain")),
        ];
        let faults: Vec<_> =
            self.faults.iter().filter(|&&at| time.share(at) <= 1.0).take(MOST_FAULTS).collect();
        let swatch = |&(_, fill, name): &(_, &str, &str)| {
            (html! { rect y="-6" width="24" height="12" fill=(fill) {} }, name.into())
        };
        let mut keys: Vec<_> = spans.iter().flatten().map(swatch).collect();
        keys.extend(faults.first().map(|_| (dotted("M12 -8V8"), "an outage starts".into())));
        let drawn = html! {
            @for ([start, end], fill, _) in spans.into_iter().flatten() {
                rect x=(start) y=(top) width=(px(end - start)) height=(bottom - top) fill=(fill) {}
            }
            @for &at in faults { (dotted(&format!("M{} {top}V{bottom}", x(at)))) }
        };
        (drawn, keys)
    }
}

/// Draws a `line` in the style with this `number`.
fn draw_line(line: &Line, number: usize, scales: &[Scale; 2]) -> Markup {
    let [left, right, top, bottom] = AREA;
    let place = |&Point { at: [x, y], .. }: &Point| {
        [
            px(left + scales[0].share(x) * (right - left)),
            px(bottom - scales[1].share(y) * (bottom - top)),
        ]
    };
    let points: Vec<_> = line.points.iter().map(place).collect();
    html! {
        (stroke(number, &format!("M{}", points.iter().map(|[x, y]| format!("{x} {y}")).collect::<Vec<_>>().join("L"))))
        @for [x, y] in points.iter().filter(|_| points.len() <= FEW_POINTS) {
            circle cx=(x) cy=(y) r="3" fill=(COLOURS[number % COLOURS.len()]) {}
        }
        @for flag in &FLAGS {
            @for point in line.points.iter().filter(|point| (flag.is_on)(point)) { (flag.draw(place(point))) }
        }
    }
}

/// Returns the first `most` distinct values of `all`, in their order.
fn distinct<'a>(all: impl Iterator<Item = &'a String>, most: usize) -> Vec<&'a String> {
    let mut found = Vec::new();
    for value in all {
        if found.len() < most && !found.contains(&value) {
            found.push(value);
        }
    }
    found
}

impl Chart {
    /// Returns a chart that does not run over time.
    pub(super) fn new(
        name: String,
        title: String,
        axes: [Axis; 2],
        lines: impl Iterator<Item = Line>,
    ) -> Self {
        Self { name, title, axes, lines: lines.collect(), phases: Phases::default() }
    }

    /// Draws the chart, or returns `None` if it has nothing to show.
    pub(super) fn draw(self) -> Option<Figure> {
        let Self { name, title, axes, mut lines, phases } = self;
        let is_used = |flag: &&Flag| lines.iter().flat_map(|line| &line.points).any(flag.is_on);
        let flags: Vec<_> = FLAGS.iter().filter(is_used).collect();
        let row = |line: &Line, point: &Point| {
            let flagged = flags.iter().map(|flag| f64::from((flag.is_on)(point)));
            let numbers = point.at.into_iter().chain(flagged).map(Some).collect();
            Row { words: vec![line.label.clone()], numbers, varied: point.varied.clone() }
        };
        let rows = lines
            .iter()
            .flat_map(|line| line.points.iter().map(|point| row(line, point)))
            .collect();

        for line in &mut lines {
            line.points
                .retain(|&Point { at: [x, y], .. }| axes[0].can_show(x) && axes[1].can_show(y));
        }
        lines.retain(|line| !line.points.is_empty());
        let names = distinct(lines.iter().map(|line| &line.name), MOST_LINES);
        let panels = distinct(lines.iter().map(|line| &line.panel), MOST_PANELS);
        let shown: Vec<_> = (lines.iter().filter(|line| panels.contains(&&line.panel)))
            .filter_map(|line| Some((line, names.iter().position(|&name| *name == line.name)?)))
            .collect();
        shown.first()?;

        let scales = [0, 1].map(|axis| {
            axes[axis]
                .fit(shown.iter().flat_map(|(line, _)| &line.points).map(|point| point.at[axis]))
        });
        let (background, phase_keys) = phases.draw(&scales[0]);
        let heading = if panels[0].is_empty() { 0.0 } else { PANEL_TITLE };
        let height = PANEL_HEIGHT + heading;
        let body = html! { @for (index, &panel) in panels.iter().enumerate() {
            @let [column, row] = [index % PANELS_IN_A_ROW, index / PANELS_IN_A_ROW].map(|count| count as f64);
            g transform={ "translate(" (column * WIDTH) " " (row * height + heading) ")" } {
                @if !panel.is_empty() {
                    text x=((AREA[0] + AREA[1]) / 2.0) y=(AREA[2] - 8.0) text-anchor="middle" font-weight="bold" { (fitted(panel, AREA[1] - AREA[0])) }
                }
                (background)
                (grid(&scales))
                @for (line, number) in shown.iter().filter(|(line, _)| line.panel == *panel) { (draw_line(line, *number, &scales)) }
            }
        } };

        let mut keys = legend(&names, &shown);
        keys.extend(flags.iter().map(|flag| (flag.draw([12.0, 0.0]), flag.legend.into())));
        keys.extend(phase_keys);
        let left_out = lines.len() - shown.len();
        keys.extend((left_out > 0).then(|| (html! {}, format!("and {left_out} more in the CSV"))));
        let size = [
            WIDTH * panels.len().min(PANELS_IN_A_ROW) as f64,
            height * panels.len().div_ceil(PANELS_IN_A_ROW) as f64,
        ];
        let columns = axes.map(|axis| format!("{}{}", axis.column, axis.unit.suffix()));
        let header = ["series".into()]
            .into_iter()
            .chain(columns)
            .chain(flags.iter().map(|flag| flag.column.into()));
        Some(Figure { name, svg: frame(&title, size, body, keys), header: header.collect(), rows })
    }
}

/// Returns a key for each of the `names`. Where the `shown` lines of a name differ in their warnings, each line with a
/// warning gets a key of its own, which says in which panel it is.
fn legend(names: &[&String], shown: &[(&Line, usize)]) -> Vec<(Markup, String)> {
    let mut keys = Vec::new();
    for (number, &name) in names.iter().enumerate() {
        let own: Vec<_> =
            shown.iter().filter(|(_, style)| *style == number).map(|(line, _)| line).collect();
        let mut add = |label: String| keys.push((stroke(number, "M0 0H24"), label));
        match own.first() {
            None => {}
            Some(first) if own.iter().all(|line| line.label == first.label) => {
                add(first.label.clone())
            }
            Some(_) => {
                own.iter()
                    .find(|line| line.label == *name)
                    .into_iter()
                    .for_each(|_| add(name.clone()));
                for line in own.iter().filter(|line| line.label != *name) {
                    add(if line.panel.is_empty() {
                        line.label.clone()
                    } else {
                        format!("{} at {}", line.label, line.panel)
                    });
                }
            }
        }
    }
    keys
}
