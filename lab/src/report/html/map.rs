//! The topology, coloured by load. Each half of a link stands for the direction that leaves its end.

use maud::{Markup, html};
use xorfabric_dataplane::LinkStats;
use xorfabric_proto::NodeId;
use xorfabric_proto::faults::Health;

use super::figure::{COLOURS, Figure, INK, Row, WIDTH, frame, px};
use super::layout::{Layout, Point};
use super::saved::Run;

/// The least load, colour and label of each shade. The shades darken steadily, so they keep their order in grey too.
const SHADES: [(f64, &str, &str); 6] = [
    (0.0, "#dcdcdc", "under 0.5%"),
    (0.005, "#a1dab4", "to 25%"),
    (0.25, "#41b6c4", "to 50%"),
    (0.5, "#2c7fb8", "to 75%"),
    (0.75, "#2a3f9e", "to 95%"),
    (0.95, "#060f33", "over 95%"),
];
const PAUSED: &str = COLOURS[1];
const DECODING: &str = COLOURS[3];
/// For each strength of the pause mark: the least share of time paused, the opacity, and the label.
const PAUSES: [(f64, f64, &str); 2] = [
    (0.005, 0.25, "paused or out of credit, 0.5 to 10% of the time"),
    (0.1, 0.9, "paused over 10%"),
];
/// With fewer pixels than this between routers, there is no room for names, arrows and tooltips.
const ROOMY: f64 = 40.0;
const LARGEST_STEP: f64 = 110.0;
const TOP: f64 = 30.0;

/// The half of a link that stands for one direction, with its ends in pixels.
struct Half<'a> {
    link: &'a LinkStats,
    ends: [Point; 2],
    load: f64,
}

impl Half<'_> {
    /// Returns, in SVG path syntax, the point at a `share` of the half's length and `right` pixels to its right.
    fn at(&self, share: f64, right: f64) -> String {
        let ([a, b], length) = (self.ends, self.length());
        let [dx, dy] = [b[0] - a[0], b[1] - a[1]];
        format!(
            "{} {}",
            px(a[0] + dx * share - dy / length * right),
            px(a[1] + dy * share + dx / length * right)
        )
    }

    fn length(&self) -> f64 {
        libm::hypot(self.ends[1][0] - self.ends[0][0], self.ends[1][1] - self.ends[0][1]).max(0.1)
    }

    fn line(&self, right: f64) -> String {
        format!("M{}L{}", self.at(0.0, right), self.at(1.0, right))
    }

    /// Returns the SVG path of an arrow along the half, `width` pixels wide.
    fn arrow(&self, width: f64) -> String {
        let neck = (1.0 - 1.8 * width / self.length()).max(0.5);
        let corners = [
            (0.0, 0.5),
            (neck, 0.5),
            (neck, 1.1),
            (1.0, 0.0),
            (neck, -1.1),
            (neck, -0.5),
            (0.0, -0.5),
        ];
        format!("M{}Z", corners.map(|(share, right)| self.at(share, right * width)).join("L"))
    }

    fn shade(&self) -> usize {
        SHADES.iter().rposition(|shade| self.load >= shade.0).unwrap_or(0)
    }

    fn paused(&self) -> f64 {
        self.link.paused_share.unwrap_or(0.0)
    }

    fn pause_strength(&self) -> Option<usize> {
        PAUSES.iter().rposition(|mark| self.paused() >= mark.0)
    }

    fn groups(&self) -> u64 {
        self.link.encoder.map_or(0, |encoder| encoder.group_packets.samples)
    }
}

fn ring(place: &str, radius: f64) -> Markup {
    html! { g transform={ "translate(" (place) ")" } stroke=(DECODING) stroke-width="1.8" {
        circle r=(radius) fill="#fff" {}
        path d={ "M-" (radius) " 0H" (radius) "M0 -" (radius) "V" (radius) } {}
    } }
}

fn cross(place: &str) -> Markup {
    html! { path transform={ "translate(" (place) ")" } d="M-5 -5L5 5M-5 5L5 -5" stroke="#000" stroke-width="2.5" {} }
}

fn pause_mark(path: &str, width: f64, strength: usize) -> Markup {
    html! { path d=(path) stroke=(PAUSED) stroke-width=(px(width)) stroke-opacity=(PAUSES[strength].1) fill="none" {} }
}

fn decoding_mark(path: &str) -> Markup {
    html! { path d=(path) stroke=(DECODING) stroke-width="2.5" stroke-dasharray="4 2" fill="none" {} }
}

pub(super) fn draw(name: String, run: &Run) -> Option<Figure> {
    let layout = Layout::new(&run.scenario["topology"], &run.links);
    let links = || {
        run.links
            .iter()
            .filter(|link| [link.from, link.to].iter().all(|end| layout.places.contains_key(end)))
    };
    let points = || {
        layout.places.values().copied().chain(links().map(|link| layout.middle(link.from, link.to)))
    };
    let [low, high] = [f64::min, f64::max]
        .map(|pick| points().reduce(|a, b| [pick(a[0], b[0]), pick(a[1], b[1])]));
    let (low, high) = (low?, high?);
    let size = [0, 1].map(|at| high[at] - low[at] + 0.6);
    let width = if size[0] * ROOMY * 1.5 > WIDTH { 2.0 * WIDTH } else { WIDTH };
    let step = (width / size[0]).min(width * 0.85 / size[1]).min(LARGEST_STEP);
    let place = |[x, y]: Point| {
        [
            (width - size[0] * step) / 2.0 + (x - low[0] + 0.3) * step,
            TOP + (y - low[1] + 0.3) * step,
        ]
    };

    let is_roomy = step >= ROOMY && run.links.len() <= 1000;
    let radius = (step / 7.0).clamp(1.5, 14.0).max(if is_roomy { 11.0 } else { 0.0 });
    // The halves of a host's link meet in the middle of the part that its router does not cover.
    let middle = |from: NodeId, to: NodeId| {
        let [a, b] = [from.min(to), from.max(to)].map(|node| place(layout.places[&node]));
        let share = (0.5 + radius / 2.0 / libm::hypot(a[0] - b[0], a[1] - b[1])).min(0.9);
        let on_host_link =
            from.host().xor(to.host()).map(|_| [0, 1].map(|at| a[at] + (b[at] - a[at]) * share));
        on_host_link.unwrap_or_else(|| place(layout.middle(from, to)))
    };

    // If any link has no known load, the busiest link stands in for a full one.
    let (is_relative, most) =
        (links().any(|link| link.load.is_none()), links().map(|link| link.bytes).max()?.max(1));
    let half = |link| {
        let LinkStats { from, to, load, bytes, .. }: &LinkStats = link;
        Half {
            link,
            ends: [place(layout.places[from]), middle(*from, *to)],
            load: load.filter(|_| !is_relative).unwrap_or(*bytes as f64 / most as f64),
        }
    };
    let mut halves: Vec<_> = links().map(half).collect();
    let varied = std::rc::Rc::new(run.varied.clone());
    let rows = halves.iter().map(|half| {
        let link = half.link;
        let counts = [
            link.bytes,
            link.queue_bytes.max.unwrap_or(0),
            half.groups(),
            half.link.recovery_packets,
        ]
        .map(|n| Some(n as f64));
        Row {
            words: vec![link.from.into(), link.to.into()],
            numbers: [&[link.load, link.paused_share][..], &counts].concat(),
            varied: varied.clone(),
        }
    });
    let rows = rows.collect();
    halves.sort_by_key(Half::shade);

    let thick = (step / 22.0).clamp(0.7, 4.5);
    let join = |is_wanted: &dyn Fn(&Half) -> bool, right: f64| -> String {
        halves.iter().filter(|half| is_wanted(half)).map(|half| half.line(right)).collect()
    };
    let paused = [0, 1].map(|strength| join(&|half| half.pause_strength() == Some(strength), 0.0));
    let decoding = join(&|half| half.link.recovery_packets > 0, thick * 1.6);
    let has_failed = |half: &&Half| half.link.health != Health::Up;
    let body = html! {
        @for ([x, y], size) in layout.groups.iter().map(|&(centre, size)| (place(centre), size * step)) {
            circle cx=(px(x)) cy=(px(y)) r=(px(size)) fill="#f3ede0" {}
        }
        @if !is_roomy { path d=(join(&|half| half.shade() == 0, 0.0)) stroke=(SHADES[0].1) stroke-width=(px(thick)) {} }
        @for (strength, path) in paused.iter().enumerate() { (pause_mark(path, thick * 2.8 + 0.5, strength)) }
        @if is_roomy {
            @for half in &halves {
                path d=(half.arrow(thick * if half.shade() == 0 { 0.6 } else { 1.0 })) fill=(SHADES[half.shade()].1) {
                    title { (format!("{} → {}: load {:.1}%, paused {:.1}%", half.link.from, half.link.to, half.load * 100.0, half.paused() * 100.0)) }
                }
            }
        } @else {
            @for (shade, (_, colour, _)) in SHADES.iter().enumerate().skip(1) {
                path d=(join(&|half| half.shade() == shade, 0.0)) stroke=(colour) stroke-width=(px(thick)) {}
            }
        }
        (decoding_mark(&decoding))
        @for (node, [x, y]) in layout.places.iter().map(|(node, &at)| (node, place(at).map(px))) {
            @if node.router().is_some() {
                circle cx=(x) cy=(y) r=(px(radius)) fill="#fff" stroke=(INK) stroke-width=(px(thick.min(1.0))) {}
                @if is_roomy { text x=(x) y=(px(y + 3.5)) text-anchor="middle" font-size="10" { (node) } }
            } @else {
                @let side = (step / 14.0).clamp(1.0, 7.0);
                rect x=(px(x - side / 2.0)) y=(px(y - side / 2.0)) width=(px(side)) height=(px(side)) fill="#666" {
                    @if is_roomy { title { (node) } }
                }
                @if is_roomy && layout.places.len() <= 64 { text x=(x) y=(px(y + 14.0)) text-anchor="middle" font-size="9" fill="#555" { (node) } }
            }
        }
        @for half in halves.iter().filter(|half| half.groups() > 0) { (ring(&half.at(0.62, 0.0), px(thick + 1.5))) }
        @for half in halves.iter().filter(has_failed) { (cross(&half.at(0.9, 0.0))) }
    };

    let shade = |&(_, colour, label): &(f64, &str, &str)| {
        (html! { path d="M0 0H24" stroke=(colour) stroke-width="6" {} }, label.into())
    };
    let has_pauses = paused.iter().any(|path| !path.is_empty());
    let marks = [
        (has_pauses, pause_mark("M0 0H24", 11.0, 0), PAUSES[0].2),
        (has_pauses, pause_mark("M0 0H24", 11.0, 1), PAUSES[1].2),
        (halves.iter().any(|half| half.groups() > 0), ring("12 0", 6.0), "queue drained here"),
        (!decoding.is_empty(), decoding_mark("M0 0H24"), "decoding path in use"),
        (halves.iter().any(|half| has_failed(&half)), cross("12 0"), "failed at the end"),
        (true, html! { rect x="9" y="-3" width="6" height="6" fill="#666" {} }, "host"),
        (true, html! {}, "each half of a link shows what leaves its end"),
        (layout.remark().is_some(), html! {}, layout.remark().unwrap_or_default()),
    ];
    let keys = SHADES
        .iter()
        .map(shade)
        .chain(marks.into_iter().filter(|mark| mark.0).map(|mark| (mark.1, mark.2.into())));
    let what = if is_relative {
        "Bytes of each link, as a share of the busiest's"
    } else {
        "Load of each link"
    };
    Some(Figure {
        name,
        svg: frame(
            &run.heading(what),
            [width, px(TOP + size[1] * step + 8.0)],
            body,
            keys.collect(),
        ),
        header: [
            "from",
            "to",
            "load",
            "paused_share",
            "bytes",
            "peak_queue_bytes",
            "groups",
            "recovery_packets",
        ]
        .map(String::from)
        .into(),
        rows,
    })
}
