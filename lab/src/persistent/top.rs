//! `top`: links, queues, pauses, coding and drops of a persistent fabric, as they change.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use ratatui::Frame;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Row, Table};
use xorfabric_dataplane::{Counters, LinkMeters, Meters};
use xorfabric_proto::Time;
use xorfabric_proto::faults::Health;

use super::state::State;
use crate::api;
use crate::api::{FIDELITY, METERS};
use crate::console::Interrupt;
use crate::fidelity::Fidelity;
use crate::{Error, print};
use crate::{report, units};

const HEADER: [&str; 9] = [
    "link",
    "state",
    "load",
    "throughput",
    "packets/s",
    "queue",
    "paused",
    "coded/s",
    "recovery/s",
];
/// The number of links that are shown without a terminal.
const PLAIN_ROWS: usize = 20;
const SHORTEST_INTERVAL: Time = Time::millis(50);
const KEYS: &str = "sort: (t)hroughput (u) queue (p)aused (c)oding   up/down scroll   (q)uit";

#[derive(Clone, Copy)]
enum Order {
    Throughput,
    Queue,
    Paused,
    Coding,
}

/// What has changed between two readings.
struct View {
    summary: Vec<String>,
    links: Vec<Link>,
}

struct Link {
    now: LinkMeters,
    load: Option<f64>,
    paused: f64,
    /// The link's bits, packets, coding groups and recovery packets per second.
    rates: [f64; 4],
}

impl View {
    fn between(name: &str, before: &Meters, now: &Meters, fidelity: &Fidelity) -> Self {
        let nanos = now.elapsed_ns.saturating_sub(before.elapsed_ns).max(1) as f64;
        let share = |[before, now]: [u64; 2]| now.saturating_sub(before) as f64 / nanos;
        let link = |(before, &now): (&LinkMeters, &LinkMeters)| {
            let counts = |link: &LinkMeters| {
                [link.bytes * 8, link.packets, link.groups, link.recovery_packets]
            };
            Link {
                now,
                load: before.busy_ns.zip(now.busy_ns).map(|both| share(both.into())),
                paused: share([before.paused_ns, now.paused_ns]),
                rates: std::array::from_fn(|at| {
                    share([counts(before)[at], counts(&now)[at]]) * 1e9
                }),
            }
        };
        let count = |count: fn(&Counters) -> u64| {
            let both = [count(&before.counters), count(&now.counters)];
            format!("{:.0}/s ({})", share(both) * 1e9, both[1])
        };
        let failed = now
            .links
            .iter()
            .filter(|link| link.health != Health::Up && link.from < link.to)
            .count();
        let mut summary = vec![
            format!(
                "{name}: up for {}, {} links, {failed} failed",
                units::time(now.elapsed_ns),
                now.links.len() / 2
            ),
            format!(
                "pauses {}   coded {}   recovery {}   refused {}",
                count(|all| all.pause_frames),
                count(|all| all.coded_packets),
                count(|all| all.recovery_packets),
                count(|all| all.refused)
            ),
            match now.counters.drops.total() {
                0 => "drops none".into(),
                _ => format!(
                    "drops {}: {}",
                    count(|all| all.drops.total()),
                    report::drops(&now.counters.drops)
                ),
            },
            format!("verdict: {}", api::headline(fidelity)),
        ];
        summary.extend(fidelity.reasons.iter().map(|reason| format!("  {reason}")));
        // An absent agent's links are missing, so links are paired by their ends. Parallel links keep their order.
        let mut earlier = BTreeMap::<_, VecDeque<_>>::new();
        for link in &before.links {
            earlier.entry((link.from, link.to)).or_default().push_back(link);
        }
        let links = now.links.iter().map(|now| {
            let before = earlier.get_mut(&(now.from, now.to)).and_then(VecDeque::pop_front);
            link((before.unwrap_or(now), now))
        });
        Self { summary, links: links.collect() }
    }

    /// Sorts the links by `order`, highest first. Failed links come before all others.
    fn sort(&mut self, order: Order) {
        let figure = |link: &Link| match order {
            Order::Throughput => link.rates[0],
            Order::Queue => link.now.queue_bytes as f64,
            Order::Paused => link.paused,
            Order::Coding => link.rates[2] + link.rates[3],
        };
        self.links.sort_by_key(|link| {
            std::cmp::Reverse((link.now.health != Health::Up, figure(link).to_bits()))
        });
    }

    fn draw(&self, frame: &mut Frame, skipped: usize) {
        let height = self.summary.len() as u16 + 1;
        let [top, middle, bottom] = Layout::vertical([
            Constraint::Length(height),
            Constraint::Fill(1),
            Constraint::Length(1),
        ])
        .areas(frame.area());
        frame.render_widget(Text::from_iter(self.summary.iter().map(String::as_str)), top);
        let aligned = |(at, cell): (usize, String)| {
            if at < 2 { Line::from(cell) } else { Line::from(cell).right_aligned() }
        };
        let rows = self.links.iter().skip(skipped).take(middle.height.into()).map(|link| {
            let style = match link.now.health {
                Health::Up if link.paused > 0.0 => Style::new().fg(Color::Yellow),
                Health::Up => Style::new(),
                _ => Style::new().bold().reversed(),
            };
            Row::new(link.cells().into_iter().enumerate().map(aligned)).style(style)
        });
        let header = Row::new(HEADER.map(String::from).into_iter().enumerate().map(aligned))
            .style(Style::new().bold().underlined());
        let widths = [12, 5, 4, 11, 9, 7, 6, 7, 10].map(Constraint::Min);
        frame.render_widget(Table::new(rows, widths).header(header), middle);
        frame.render_widget(Line::from(KEYS).style(Style::new().dim()), bottom);
    }
}

impl Link {
    fn cells(&self) -> Vec<String> {
        let (percent, [bits, packets, groups, recovery]) =
            (|share: f64| format!("{:.0}%", share * 100.0), self.rates);
        let state = match self.now.health {
            Health::Up => "up",
            Health::Down => "DOWN",
            _ => "MUTE",
        };
        vec![
            format!("{} -> {}", self.now.from, self.now.to),
            state.into(),
            self.load.map_or("-".into(), percent),
            units::rate(bits),
            format!("{packets:.0}"),
            units::size(self.now.queue_bytes),
            percent(self.paused),
            format!("{groups:.0}"),
            format!("{recovery:.0}"),
        ]
    }
}

/// Redraws the fabric `name` after each `interval`, such as `1s`, until `q` is pressed. With a `count`, it prints that
/// many tables instead. Without a terminal, `count` defaults to one.
pub fn top(name: &str, interval: &str, count: Option<u64>) -> Result<(), Error> {
    let interval = interval.parse().and_then(|time: Time| {
        (time >= SHORTEST_INTERVAL).then_some(time).ok_or(format!("{time} is too short"))
    });
    let remedy = format!("give {SHORTEST_INTERVAL} or more");
    let interval: Duration =
        interval.map_err(|cause| Error::bad_input(format!("--interval: {cause}"), remedy))?.into();
    let state = State::open(name)?;
    let mut last: Meters = state.ask_engine(METERS, None)?;
    let mut look = || {
        let before = std::mem::replace(&mut last, state.ask_engine(METERS, None)?);
        Ok::<_, Error>(View::between(name, &before, &last, &state.ask_engine(FIDELITY, None)?))
    };
    if count.is_none() && io::stdout().is_terminal() && io::stdin().is_terminal() {
        let interrupt = Interrupt::catch()?;
        let ended = ratatui::try_init()
            .map_err(Error::from)
            .and_then(|terminal| interact(terminal, interval, &interrupt, look));
        return ended.and(ratatui::try_restore().map_err(Error::from));
    }
    (0..count.unwrap_or(1)).try_for_each(|round| {
        std::thread::sleep(interval);
        let mut view = look()?;
        view.sort(Order::Throughput);
        let table = report::table(2, &HEADER, view.links.iter().take(PLAIN_ROWS).map(Link::cells));
        print(format_args!(
            "{}{}\n\n{table}",
            if round > 0 { "\n" } else { "" },
            view.summary.join("\n")
        ))
    })
}

fn interact(
    mut terminal: ratatui::DefaultTerminal,
    interval: Duration,
    interrupt: &Interrupt,
    mut look: impl FnMut() -> Result<View, Error>,
) -> Result<(), Error> {
    std::thread::sleep(SHORTEST_INTERVAL.into());
    let (mut view, mut due, mut order, mut skipped) =
        (look()?, Instant::now() + interval, Order::Throughput, 0usize);
    while interrupt.check().is_ok() {
        if Instant::now() >= due {
            (view, due) = (look()?, Instant::now() + interval);
        }
        view.sort(order);
        let page = usize::from(terminal.draw(|frame| view.draw(frame, skipped))?.area.height / 2);
        let wait = due.saturating_duration_since(Instant::now()).min(Duration::from_millis(200));
        let Some(key) = event::poll(wait)?
            .then(event::read)
            .transpose()?
            .and_then(|event| event.as_key_press_event())
        else {
            continue;
        };
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
            KeyCode::Char('q') | KeyCode::Esc => break,
            KeyCode::Char('t') => order = Order::Throughput,
            KeyCode::Char('u') => order = Order::Queue,
            KeyCode::Char('p') => order = Order::Paused,
            KeyCode::Char('c') => order = Order::Coding,
            KeyCode::Up => skipped = skipped.saturating_sub(1),
            KeyCode::PageUp => skipped = skipped.saturating_sub(page),
            KeyCode::Down => skipped += 1,
            KeyCode::PageDown => skipped += page,
            _ => {}
        }
        skipped = skipped.min(view.links.len().saturating_sub(1));
    }
    Ok(())
}
