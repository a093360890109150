//! Charts of lines.

use maud::{Markup, html};

use super::axis::{Axis, Scale};
use super::figure::{COLOURS, Figure, INK, WIDTH, frame, px};

/// The most lines that a chart draws, since more could not be told apart. The CSV has all lines.
const MOST_LINES: usize = 16;
const MOST_FAULTS: usize = 100;
/// The dash patterns. Lines differ in pattern too, so that they survive grey print and show through each other.
const DASHES: [&str; 4] = ["none", "7 3", "2 3", "9 3 2 3"];
/// The left, right, top and bottom edges of the plot area, in pixels.
const AREA: [f64; 4] = [90.0, WIDTH - 32.0, 36.0, 276.0];
/// A line with at most this many points has its points marked.
const FEW_POINTS: usize = 16;

pub(super) struct Line {
    pub(super) label: String,
    pub(super) points: Vec<[f64; 2]>,
    /// The x of each point whose traffic was past saturation.
    pub(super) saturated: Vec<f64>,
    /// The x of each point whose value is largely due to the machine's lateness.
    pub(super) noisy: Vec<f64>,
}

impl Line {
    /// Returns a line with no flag on any point.
    pub(super) fn new(label: String, points: Vec<[f64; 2]>) -> Self {
        Self { label, points, saturated: Vec::new(), noisy: Vec::new() }
    }
}

/// A warning on single points. A chart that has any such point gets a key in its legend and a column in its CSV.
struct Flag {
    column: &'static str,
    legend: &'static str,
    /// The sign that is drawn on the point, as a path relative to it.
    shape: &'static str,
    /// Returns the x of each point of a line that has the flag.
    places: fn(&Line) -> &[f64],
}

const FLAGS: [Flag; 2] = [
    Flag {
        column: "saturated",
        legend: "saturated",
        shape: "m-6 -6l12 12m0 -12l-12 12",
        places: |line| &line.saturated,
    },
    Flag {
        column: "noisy",
        legend: "much of it is the machine's",
        shape: "m-7 0l7 -7l7 7l-7 7z",
        places: |line| &line.noisy,
    },
];

impl Flag {
    fn is_on(&self, line: &Line, [x, _]: &[f64; 2]) -> bool {
        (self.places)(line).contains(x)
    }

    fn draw(&self, [x, y]: [f64; 2]) -> Markup {
        html! { path d={ "M" (x) " " (y) (self.shape) } fill="none" stroke=(INK) stroke-width="1.5" {} }
    }
}

pub(super) struct Chart {
    pub(super) name: String,
    pub(super) title: String,
    pub(super) axes: [Axis; 2],
    pub(super) lines: Vec<Line>,
    /// The x up to which the chart is shaded as the warm-up.
    pub(super) warmup: f64,
    /// The x at which each outage starts.
    pub(super) faults: Vec<f64>,
}

fn stroke(number: usize, path: &str) -> Markup {
    let dashes = DASHES[(number + number / COLOURS.len()) % DASHES.len()];
    html! { path d=(path) fill="none" stroke=(COLOURS[number % COLOURS.len()]) stroke-width="2" stroke-dasharray=(dashes) stroke-linejoin="round" {} }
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

impl Chart {
    /// Draws the chart, or returns `None` if it has nothing to show.
    pub(super) fn draw(self) -> Option<Figure> {
        let Self { name, title, axes, mut lines, warmup, faults } = self;
        let is_used = |flag: &&Flag| lines.iter().any(|line| !(flag.places)(line).is_empty());
        let flags: Vec<_> = FLAGS.iter().filter(is_used).collect();
        let row = |line: &Line, point: &[f64; 2]| {
            let flagged = flags.iter().map(|flag| f64::from(flag.is_on(line, point)));
            (vec![line.label.clone()], point.iter().copied().chain(flagged).map(Some).collect())
        };
        let rows = lines
            .iter()
            .flat_map(|line| line.points.iter().map(|point| row(line, point)))
            .collect();
        lines.iter_mut().for_each(|line| {
            line.points.retain(|&[x, y]| axes[0].can_show(x) && axes[1].can_show(y))
        });
        lines.retain(|line| !line.points.is_empty());
        let left_out = lines.len().saturating_sub(MOST_LINES);
        lines.truncate(MOST_LINES);
        lines.first()?;

        let scales = [0, 1].map(|at| {
            axes[at].fit(lines.iter().flat_map(|line| &line.points).map(|point| point[at]))
        });
        let [left, right, top, bottom] = AREA;
        let place = |&[x, y]: &[f64; 2]| {
            [
                px(left + scales[0].share(x) * (right - left)),
                px(bottom - scales[1].share(y) * (bottom - top)),
            ]
        };
        let mark = |path: String| html! { path d=(path) stroke=(INK) stroke-dasharray="1 3" {} };
        let faults: Vec<_> = faults
            .iter()
            .map(|&x| scales[0].share(x))
            .filter(|&share| share <= 1.0)
            .take(MOST_FAULTS)
            .collect();
        let body = html! {
            @if warmup > 0.0 {
                rect x=(left) y=(top) width=(px(scales[0].share(warmup).min(1.0) * (right - left))) height=(bottom - top) fill="#f3ede0" {}
            }
            (grid(&scales))
            @for share in &faults { (mark(format!("M{} {top}V{bottom}", px(left + share * (right - left))))) }
            @for (number, line) in lines.iter().enumerate() {
                @let points: Vec<_> = line.points.iter().map(place).collect();
                (stroke(number, &format!("M{}", points.iter().map(|[x, y]| format!("{x} {y}")).collect::<Vec<_>>().join("L"))))
                @for [x, y] in points.iter().filter(|_| points.len() <= FEW_POINTS) {
                    circle cx=(x) cy=(y) r="3" fill=(COLOURS[number % COLOURS.len()]) {}
                }
                @for flag in &flags {
                    @for point in line.points.iter().filter(|point| flag.is_on(line, point)) { (flag.draw(place(point))) }
                }
            }
        };
        let mut keys: Vec<_> = lines
            .iter()
            .enumerate()
            .map(|(number, line)| (stroke(number, "M0 0H24"), line.label.clone()))
            .collect();
        keys.extend(flags.iter().map(|flag| (flag.draw([12.0, 0.0]), flag.legend.into())));
        keys.extend((warmup > 0.0).then(|| {
            (html! { rect y="-6" width="24" height="12" fill="#f3ede0" {} }, "warm-up".into())
        }));
        keys.extend(faults.first().map(|_| (mark("M12 -8V8".into()), "an outage starts".into())));
        keys.extend((left_out > 0).then(|| (html! {}, format!("and {left_out} more in the CSV"))));
        let columns = axes.map(|axis| format!("{}{}", axis.column, axis.unit.suffix()));
        Some(Figure {
            name,
            svg: frame(&title, [WIDTH, bottom + 44.0], body, keys),
            header: ["series".into()]
                .into_iter()
                .chain(columns)
                .chain(flags.iter().map(|flag| flag.column.into()))
                .collect(),
            rows,
        })
    }
}
