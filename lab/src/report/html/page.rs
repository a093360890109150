//! The page: the comparison and its verdict, and then the plots.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::figure::Figure;
use super::saved::{Run, Saved, text};
use super::{DEMO_MARK, PLOTS, latency, map, over_time, paused, slowdowns, sweeps};
use crate::results::Mode;
use crate::traffic::TrafficResult;
use crate::{report, units};

/// The page stops adding runs once their plots take this many bytes.
const PLOT_BYTES: usize = 5_000_000;
const MOST_DETAILED: usize = 64;
/// With more runs than this, each run's plots are folded away.
const MOST_UNFOLDED: usize = 8;
const MOST_TRAFFICS: usize = 12;
const MOST_ROWS: usize = 1000;
const MOST_SENTENCES: usize = 24;

pub(super) struct Page {
    pub(super) html: String,
    pub(super) figures: Vec<Figure>,
    /// Whether the plots are also written as files.
    has_files: bool,
}

/// Replaces `us` with `µs` in `text`, since HTML is not limited to ASCII.
fn micro(text: String) -> String {
    text.replace(" us", " µs")
}

fn verdict(run: &Run) -> Markup {
    let word = report::verdict_of(run.fidelity.faithful, run.fabric.deadlocked, run.mode);
    html! { span .bad[!run.fidelity.faithful || run.fabric.deadlocked] { (word) } }
}

fn banner(runs: &[Run]) -> Markup {
    let unfaithful: Vec<_> = runs.iter().filter(|run| !run.fidelity.faithful).collect();
    let deadlocked = runs.iter().filter(|run| run.fabric.deadlocked).count();
    html! { div .verdict .bad[!unfaithful.is_empty() || deadlocked > 0] {
        @if !unfaithful.is_empty() {
            strong { "Not faithful: " (unfaithful.len()) " of " (runs.len()) " runs." }
            @if unfaithful.iter().any(|run| run.mode == Mode::Live) { " Their figures show the machine as well as the scenario." }
            ul { @for run in unfaithful.iter().take(MOST_SENTENCES) { li { (run.title()) ": " (run.fidelity.reasons.join("; ")) "." } } }
        } @else if runs.iter().all(|run| run.mode == Mode::Sim) {
            strong { "Faithful." } " Simulated in virtual time, so the machine has no part in these figures."
        } @else {
            strong { "Faithful." } " Live on " (runs[0].engine.backend) ", and the machine kept up with every run."
        }
        @if runs.iter().any(|run| run.guests.is_some()) { " " (crate::guests::NO_COMPUTING_TIME.replace('`', "")) }
        @if deadlocked > 0 { " " strong { (deadlocked) " deadlocked." } }
    } }
}

fn traffic_cells(result: &TrafficResult, is_live: bool) -> Vec<String> {
    let counts = result.counts.map(|all| {
        [all.delivered, all.refused, all.lost, all.stuck].map(|count| count.to_string())
    });
    let throughput = result.throughput_bps.map_or("-".into(), units::rate);
    [
        &[throughput][..],
        &Vec::from_iter(report::percentiles(result, is_live).into_iter().map(micro)),
        &counts.unwrap_or(["-"; 4].map(String::from)),
    ]
    .concat()
}

fn comparison(runs: &[Run]) -> Markup {
    let (mut rows, is_sweep) = (0, runs.len() > 1);
    let fits = |run: &&Run| {
        rows += run.traffic.len().max(1);
        rows <= MOST_ROWS.max(run.traffic.len())
    };
    let shown: Vec<_> = runs.iter().take_while(fits).collect();
    let is_live = runs.iter().any(|run| run.mode == Mode::Live);
    let latencies = report::percentile_headings(is_live);
    let results = || runs.iter().flat_map(|run| &run.traffic).map(|traffic| &traffic.1);
    let of_run = |run: &Run| {
        let prefix = if is_sweep { format!("{}: ", run.title()) } else { String::new() };
        let all = run.traffic.iter().flat_map(|(name, result)| report::caveats(name, result, true));
        all.map(|caveat| format!("{prefix}{caveat}")).collect::<Vec<_>>()
    };
    let caveats: Vec<_> = runs.iter().flat_map(of_run).collect();
    let collectives = report::jobs::rows(shown.iter().map(|run| (run.title(), &run.traffic[..])));
    let skip = usize::from(!is_sweep);
    let schedules = shown.iter().flat_map(|run| {
        let prefix = if is_sweep { format!("{}: ", run.title()) } else { String::new() };
        run.traffic.iter().filter_map(move |(name, result)| {
            Some(format!("{prefix}{}", report::jobs::schedule(name, result)?))
        })
    });
    html! {
        div .scroll { table {
            thead { tr {
                @if is_sweep { th .word { "Run" } }
                th .word { "Verdict" }
                th .word { "Routing" }
                th .word { "Traffic" }
                th { "Throughput" }
                @for title in latencies { th { (title) } }
                @for title in ["Delivered", "Refused", "Lost", "Stuck", "Pause frames", "Peak queue"] { th { (title) } }
            } }
            @for run in &shown { tbody {
                @let span = run.traffic.len().clamp(1, MOST_ROWS);
                @for row in 0..span { tr {
                    @if row == 0 && is_sweep { th .word rowspan=(span) { (run.title()) } }
                    @if row == 0 {
                        td .word rowspan=(span) { (verdict(run)) }
                        td .word rowspan=(span) { (text(&run.scenario["routing"]["algorithm"])) }
                    }
                    @if let Some((name, result)) = run.traffic.get(row) {
                        td .word { (name) (result.saturation_remark()) }
                        @for cell in traffic_cells(result, is_live) { td { (cell) } }
                    } @else { td .word colspan=(6 + latencies.len()) { "none" } }
                    @if row == 0 {
                        td rowspan=(span) { (run.fabric.counters.pause_frames) }
                        td rowspan=(span) { (units::size(run.fabric.peak_queue_bytes)) }
                    }
                } }
            } }
        } }
        p .note {
            "Latency is one way, of delivered packets, and includes the wait at the source. A refused packet never entered the fabric."
            @if is_live { " " (report::WITHOUT_MACHINE_NOTE) }
            @if results().any(report::has_star) { " " (report::STAR_NOTE) }
            @if shown.len() < runs.len() { " The result has " (runs.len() - shown.len()) " more runs." }
        }
        @if !collectives.is_empty() { div .scroll { table {
            thead { tr { @for (column, title) in report::jobs::HEADER.iter().enumerate().skip(skip) {
                th .word[column < 2] { (title[..1].to_uppercase()) (title[1..]) }
            } } }
            tbody { @for row in collectives { tr { @for (column, cell) in row.into_iter().enumerate().skip(skip) {
                td .word[column < 2] { (micro(cell).replace("->", "→")) }
            } } } }
        } } }
        @for sentence in schedules.take(MOST_SENTENCES) { p { (micro(sentence)) } }
        @if !caveats.is_empty() { ul .note {
            @for caveat in caveats.iter().take(MOST_SENTENCES) { li { (caveat) } }
            @if caveats.len() > MOST_SENTENCES { li { "And " (caveats.len() - MOST_SENTENCES) " more of the kind." } }
        } }
    }
}

fn sentences(runs: &[Run], traffic: &str) -> Markup {
    let tails = runs.iter().filter_map(|run| Some((run, run.result(traffic)?.tail.as_ref()?)));
    html! { ul .tails { @for (run, tail) in tails.take(MOST_SENTENCES) { li {
        strong { @if runs.len() > 1 { (run.label()) } @else { (traffic) } } ": " (micro(tail.sentence("→")))
        span .note { " From " (tail.packets) " of " (tail.followed) " packets followed." }
    } } } }
}

impl Page {
    /// Builds the page of `saved`, which must have at least one run.
    pub(super) fn new(saved: &Saved, has_files: bool) -> Self {
        let (mut page, runs) =
            (Self { html: String::new(), figures: Vec::new(), has_files }, &saved.runs[..]);
        let mut names = Vec::new();
        for (name, _) in runs.iter().flat_map(|run| &run.traffic) {
            names.extend((names.len() <= MOST_TRAFFICS && !names.contains(&name)).then_some(name));
        }
        let has_more = names.len() > MOST_TRAFFICS;
        names.truncate(MOST_TRAFFICS);
        // The victim comes first, since the demo is about it.
        names.sort_by_key(|name| *name != report::VICTIM);
        let traffic: Vec<_> = names.iter().map(|name| page.traffic(runs, name)).collect();
        let paused = page.show(paused::draw(runs));
        let mut details = Vec::new();
        for (number, run) in (1..).zip(runs).take(MOST_DETAILED) {
            if page.figures.iter().map(|figure| figure.svg.0.len()).sum::<usize>() < PLOT_BYTES
                || number == 1
            {
                details.push(page.details(number, run, runs.len()));
            }
        }

        let (scenario, is_demo) = (&runs[0].scenario, !has_files && runs[0].mechanism().is_some());
        let file = scenario["inputs"][0]["name"].as_str().unwrap_or("a scenario");
        let hosts = runs[0]
            .links
            .iter()
            .filter_map(|link| link.from.host())
            .collect::<std::collections::BTreeSet<_>>()
            .len();
        let first = if runs.len() > 1 { "The first run has " } else { "The run has " };
        let html = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="generator" content=(if is_demo { DEMO_MARK } else { "xorfabric" });
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { (file) " – xorfabric" }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body {
                    h1 { (file) }
                    p .note {
                        (first) (hosts) " hosts on a " (text(&scenario["topology"]["kind"])) " topology, with "
                        (text(&scenario["routing"]["algorithm"])) " routing, for " (runs[0].time("duration"))
                        ". Measured by xorfabric " (saved.version) "."
                    }
                    (banner(runs))
                    (comparison(runs))
                    @for section in traffic { (section) }
                    @if has_more { p .note { "Only the first " (MOST_TRAFFICS) " traffics have plots." } }
                    h2 { "The fabric" }
                    (paused)
                    @for section in &details { (section) }
                    @if details.len() < runs.len() { p .note { "Only the first " (details.len()) " runs have these plots." } }
                }
            }
        };
        Self { html: html.0, ..page }
    }

    fn show(&mut self, figures: impl IntoIterator<Item = Figure>) -> Markup {
        let first = self.figures.len();
        self.figures.extend(figures);
        html! { div .plots { @for Figure { name, svg, .. } in &self.figures[first..] { figure #(name) {
            (svg)
            @if self.has_files { figcaption {
                a href={ (PLOTS) "/" (name) ".svg" } { "SVG" } " · " a href={ (PLOTS) "/" (name) ".csv" } { "CSV" }
            } }
        } } } }
    }

    fn traffic(&mut self, runs: &[Run], name: &str) -> Markup {
        let first = self.figures.len();
        let sweep =
            self.show(sweeps::draw(runs, name).into_iter().chain(slowdowns::draw(runs, name)));
        let tail = self
            .show(latency::distributions(runs, name).into_iter().chain(latency::tails(runs, name)));
        html! { @if self.figures.len() > first { h2 { "Traffic: " (name) } (sweep) (tail) (sentences(runs, name)) } }
    }

    fn details(&mut self, number: usize, run: &Run, count: usize) -> Markup {
        let plots = self.show(
            map::draw(format!("map-{number}"), run).into_iter().chain(over_time::draw(number, run)),
        );
        let drops = &run.fabric.counters.drops;
        let facts = html! { p .note {
            "Dropped: " (if drops.total() > 0 { report::drops(drops) } else { "nothing".into() }) "."
            @if run.links.iter().all(|link| link.paused_ns == 0) { " No link was ever paused." }
            }
            @let outages = report::outages("outage", (&run.outages, &run.fabric, &run.links));
            @if !outages.is_empty() { pre .scroll { (micro(outages).trim()) } }
        };
        html! { @if count == 1 { (facts) (plots) } @else {
            details open[count <= MOST_UNFOLDED || number == 1] { summary { (run.title()) " · " (verdict(run)) } (facts) (plots) }
        } }
    }
}
