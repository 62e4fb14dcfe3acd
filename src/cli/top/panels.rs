//! Draws the dashboard. It fits 80×24, and uses more room where there is some. Colours are the
//! terminal's own, so that light and dark themes both work.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Min};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{
    Axis, Block, BorderType, Chart, Dataset, GraphType, LineGauge, Padding, Paragraph,
    RenderDirection, Row, Sparkline, Table,
};

use super::Dashboard;
use super::history::History;
use crate::admin::{Connz, Neighbor, Status};
use crate::cli::exit::printable;
use crate::cli::{clients, status, units};
use crate::gossip::Role;

struct Series {
    label: &'static str,
    counter: &'static str,
    color: Color,
}

const MESSAGES: [Series; 4] = [
    Series { label: "published", counter: "gossip_published_messages", color: Color::Magenta },
    Series { label: "received", counter: "gossip_received_messages", color: Color::Cyan },
    Series { label: "forwarded", counter: "gossip_forwarded_messages", color: Color::Blue },
    Series { label: "delivered", counter: "gossip_delivered_messages", color: Color::Green },
];
const BYTES: [Series; 2] = [
    Series { label: "bytes in", counter: "link_received_bytes", color: Color::Cyan },
    Series { label: "bytes out", counter: "link_sent_bytes", color: Color::Blue },
];
const MIN_SIZE: (u16, u16) = (60, 18);
const CHART_FROM_HEIGHT: u16 = 34;
const ALL_COLUMNS_FROM_WIDTH: u16 = 110;

pub(super) fn draw(frame: &mut Frame, dashboard: &mut Dashboard) {
    let area = frame.area();
    if area.width < MIN_SIZE.0 || area.height < MIN_SIZE.1 {
        let plea = format!("bruit top needs {}×{}", MIN_SIZE.0, MIN_SIZE.1);
        return frame.render_widget(plea, area);
    }
    let history = &dashboard.history;
    let chart_rows = if area.height >= CHART_FROM_HEIGHT { area.height * 3 / 10 } else { 0 };
    let wanted_rows = history.latest.shards.len().max(history.latest.drops().count() + 2);
    let middle_rows = wanted_rows.clamp(4, usize::from(area.height / 5).max(4)) as u16 + 2;
    let [head, top, chart, middle, bottom, foot] = area.layout(&Layout::vertical([
        Length(1),
        Length(8),
        Length(chart_rows),
        Length(middle_rows),
        Min(4),
        Length(1),
    ]));
    let [top_left, top_right] = top.layout(&Layout::horizontal([Fill(1), Length(36)]));
    let [middle_left, middle_right] = middle.layout(&Layout::horizontal([Fill(1), Fill(1)]));

    draw_head(frame, head, dashboard);
    draw_traffic(frame, top_left, history);
    draw_cluster(frame, top_right, history);
    draw_chart(frame, chart, history);
    draw_shards(frame, middle_left, history);
    draw_drops(frame, middle_right, history);
    let for_neighbors = dashboard.history.latest.neighbors().len().min(100) as u16 + 3;
    let left_over = bottom.height - for_neighbors.min(bottom.height);
    let client_rows = match dashboard.is_on_clients {
        true => bottom.height,
        false if dashboard.clients.total > 0 && left_over >= 4 => left_over,
        false => 0,
    };
    let [neighbors, clients] = bottom.layout(&Layout::vertical([Fill(1), Length(client_rows)]));
    draw_neighbors(frame, neighbors, dashboard);
    draw_clients(frame, clients, &dashboard.clients);
    frame.render_widget(foot_line(dashboard), foot);
}

fn panel(title: &str) -> Block<'static> {
    Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Color::DarkGray)
        .padding(Padding::horizontal(1))
        .title(format!(" {title} ").fg(Color::Reset).bold())
}

fn note(text: &str) -> Line<'static> {
    Line::from(format!(" {text} ").fg(Color::Reset).dim()).right_aligned()
}

fn right<'a>(cell: impl Into<Line<'a>>) -> Line<'a> {
    cell.into().right_aligned()
}

fn draw_head(frame: &mut Frame, area: Rect, dashboard: &Dashboard) {
    let status = &dashboard.history.latest;
    let state = match dashboard.fault {
        Some(_) => "● unreachable".red(),
        None if status.ready => "● ready".green(),
        None => format!("● {}", status.state()).yellow(),
    };
    let about = format!("{}  up {} ", status::io(status), units::span(status.uptime_seconds));
    frame.render_widget(right(printable(&about).dim()), area);
    let who = Line::from(vec![
        " bruit ".cyan().reversed().bold(),
        format!(" {:.8} ", status.node).bold(),
        format!("in {:.20}  ", printable(&status.cluster)).into(),
        state.bold(),
        " ".into(),
    ]);
    frame.render_widget(who, area);
}

fn foot_line(dashboard: &Dashboard) -> Line<'static> {
    let pause = if dashboard.is_paused { " resume (paused)  ".yellow() } else { " pause  ".dim() };
    let mut line = Line::from(vec![" q".bold(), " quit  ".dim()]);
    let reload_error = &dashboard.history.latest.reload_error;
    match (&dashboard.fault, reload_error) {
        (Some(fault), _) => line.push_span(printable(fault).red()),
        (_, Some(error)) => line.push_span(format!("reload failed: {}", printable(error)).yellow()),
        _ => line.extend([
            "space".bold(),
            pause,
            "↑↓".bold(),
            " scroll  ".dim(),
            "c".bold(),
            " clients".dim(),
        ]),
    }
    line
}

fn draw_traffic(frame: &mut Frame, area: Rect, history: &History) {
    let block = panel("Traffic");
    let rows = block.inner(area).rows();
    frame.render_widget(block, area);
    let messages =
        MESSAGES.iter().map(|each| (each, units::count(history.rate(each.counter)) + "/s"));
    let bytes = BYTES.iter().map(|each| (each, units::byte_rate(history.rate(each.counter))));
    for ((series, rate), row) in messages.chain(bytes).zip(rows) {
        let columns = Layout::horizontal([Length(9), Length(8), Fill(1)]).spacing(1);
        let [label, value, past] = row.layout(&columns);
        let rates: Vec<u64> =
            history.rates(series.counter).take(past.width.into()).map(|rate| rate as u64).collect();
        // Headroom keeps a steady rate from fusing with the row above.
        let peak = rates.iter().max().map_or(0, |peak| peak + peak / 3);
        let bars =
            Sparkline::default().data(rates).max(peak).direction(RenderDirection::RightToLeft);
        frame.render_widget(series.label.fg(series.color), label);
        frame.render_widget(right(rate.bold()), value);
        frame.render_widget(bars.fg(series.color), past);
    }
}

fn draw_cluster(frame: &mut Frame, area: Rect, history: &History) {
    let status = &history.latest;
    let ratio = |above: &str, below: &str| match history.rate(below) {
        0.0 => "-".to_owned(),
        below => format!("{:.1}", history.rate(above) / below),
    };
    let ready = status.lanes.iter().filter(|lane| lane.ready).count();
    let lanes = format!("{ready} of {} ready", status.lanes.len());
    let lanes = match status.lanes.iter().any(|lane| lane.publish_limit.is_some()) {
        _ if ready < status.lanes.len() => lanes.red(),
        true => format!("{lanes}, slowed").yellow(),
        false => lanes.into(),
    };
    let (held, reach) = status.retention();
    let batches = format!(
        "{}/packet {}/send",
        ratio("gossip_forwarded_messages", "link_sent_packets"),
        ratio("io_datagrams_sent", "io_trains_sent"),
    );
    let size = format!("{}, {:.4}", status::cluster_size(status), printable(&status.beacon));
    let has_failed = status.gauges.get("members_failed").is_some_and(|count| *count > 0.0);
    let members = status::members(status);
    let rows: [(&str, Span); 6] = [
        ("members", if has_failed { members.yellow() } else { members.into() }),
        ("in reach", size.into()),
        ("lanes", lanes),
        ("retention", format!("{}, {}", units::size(held), units::span(reach)).into()),
        ("memory", units::size(status.resident_bytes).into()),
        ("batches", batches.into()),
    ];
    let rows = rows.map(|(name, value)| Row::new([name.dim(), value]));
    frame.render_widget(Table::new(rows, [Length(9), Fill(1)]).block(panel("Cluster")), area);
}

fn draw_chart(frame: &mut Frame, area: Rect, history: &History) {
    let samples = usize::from(area.width / 2);
    let lines = MESSAGES.each_ref().map(|series| {
        let rates = history.rates(series.counter).take(samples + 1).enumerate();
        rates.map(|(age, rate)| (-(age as f64), rate)).collect::<Vec<_>>()
    });
    let peak = lines.iter().flatten().map(|&(_, rate)| rate).fold(8.0, f64::max);
    let step = 10f64.powf(peak.log10().floor()) / 2.0;
    let ceiling = (peak / step + 1.0).floor() * step;
    let datasets = MESSAGES.iter().zip(&lines).map(|(series, points)| {
        let dataset = Dataset::default().marker(Marker::Braille).graph_type(GraphType::Line);
        dataset.fg(series.color).data(points)
    });
    let marks =
        [0.0, ceiling / 2.0, ceiling].map(|rate| format!("{:>5}", units::count(rate)).dim());
    let reach = units::span(samples as f64 * history.interval);
    let legend =
        Line::from_iter(MESSAGES.iter().map(|it| format!(" ━ {} ", it.label).fg(it.color)));
    let chart = Chart::new(datasets.collect())
        .block(
            panel("Messages a second")
                .title(note(&format!("last {reach}")))
                .title_bottom(legend.right_aligned()),
        )
        .x_axis(Axis::default().bounds([-(samples as f64), 0.0]))
        .y_axis(Axis::default().bounds([0.0, ceiling]).labels(marks).style(Color::DarkGray));
    frame.render_widget(chart, area);
}

fn severity(share: f64) -> Color {
    match share {
        ..0.7 => Color::Green,
        ..0.9 => Color::Yellow,
        _ => Color::Red,
    }
}

fn draw_shards(frame: &mut Frame, area: Rect, history: &History) {
    let shards = &history.latest.shards;
    let queues = shards.iter().flat_map(|shard| &shard.queues);
    let fullest = queues
        .map(|queue| (100 * queue.depth / queue.capacity.max(1), &queue.name))
        .max()
        .filter(|&(percent, _)| percent > 0);
    let queues = fullest.map_or("queues empty".to_owned(), |(percent, name)| {
        format!("{} {percent}% full", printable(name))
    });
    let block = panel("Shards").title(note(&queues));
    let inner = block.inner(area);
    frame.render_widget(block, area);

    let column_count = shards.len().div_ceil(inner.height.max(1).into());
    let columns = Layout::horizontal(vec![Fill(1); column_count]).spacing(2).split(inner);
    let places = columns.iter().flat_map(|column| column.rows());
    for ((shard, &load), place) in shards.iter().zip(&history.loads).zip(places) {
        let label =
            vec![format!("cpu{:<2}", shard.cpu).dim(), format!("{:4.0}%", 100.0 * load).bold()];
        let gauge = LineGauge::default()
            .ratio(load)
            .label(label)
            .filled_symbol("━")
            .filled_style(severity(load))
            .unfilled_style(Color::DarkGray);
        frame.render_widget(gauge, place);
    }
}

fn draw_drops(frame: &mut Frame, area: Rect, history: &History) {
    let status = &history.latest;
    let mut drops: Vec<_> = status.drops().collect();
    drops.sort_by(|a, b| {
        history.rate(b.counter).total_cmp(&history.rate(a.counter)).then(b.count.cmp(&a.count))
    });
    let row = |label: &str, counter: &str, alarm: Color| {
        let (rate, total) = (history.rate(counter), status.counter(counter));
        let cells = [
            Line::from(printable(label)),
            right(units::count(rate) + "/s"),
            right(units::count(total as f64)),
        ];
        Row::new(cells).style(match (rate, total) {
            (_, 0) => Style::new().dim(),
            (0.0, _) => Style::new(),
            _ => Style::new().fg(alarm),
        })
    };
    let gaps = [
        row("gaps", "gossip_gaps", Color::Red),
        row("messages missed", "gossip_missed_messages", Color::Red),
    ];
    let rows = gaps
        .into_iter()
        .chain(drops.iter().map(|each| row(&each.reason, each.counter, Color::Yellow)));
    let block = panel("Gaps and drops").title(note("now, total"));
    frame.render_widget(Table::new(rows, [Fill(1), Length(7), Length(5)]).block(block), area);
}

fn draw_neighbors(frame: &mut Frame, area: Rect, dashboard: &mut Dashboard) {
    let status = &dashboard.history.latest;
    let mut neighbors = status.neighbors();
    // Whatever needs attention goes where it is seen without scrolling.
    neighbors.sort_by_key(|each| (each.weakest().state == "alive", !each.weakest().udp_blocked));
    let gateways = neighbors.iter().filter(|each| each.peer.role == Role::Gateway).count();
    let members = neighbors.len() - gateways;
    let block = panel("Neighbours").title(note(&format!("members {members}, gateways {gateways}")));
    if neighbors.is_empty() {
        let alone = Paragraph::new("None. Other nodes join this one with --seed.".dim());
        return frame.render_widget(alone.block(block), area);
    }

    let mut columns = vec![
        (Line::from("node"), Length(8)),
        ("address".into(), Min(15)),
        ("lanes".into(), Length(8)),
        ("via".into(), Length(3)),
        (right("rtt"), Length(6)),
        (right("φ"), Length(4)),
        (right("in"), Length(8)),
        (right("out"), Length(8)),
        (right("lag"), Length(6)),
    ];
    let is_wide = area.width >= ALL_COLUMNS_FROM_WIDTH;
    if is_wide {
        columns.extend([
            (right("lost"), Length(5)),
            ("state".into(), Length(7)),
            ("cluster".into(), Fill(1)),
        ]);
    }
    let rows = neighbors
        .iter()
        .map(|each| Row::new(neighbor_cells(each, status).into_iter().take(columns.len())));
    let table = Table::new(rows, columns.iter().map(|(_, width)| *width))
        .header(Row::new(columns.iter().map(|(name, _)| name.clone())).dim())
        .column_spacing(if is_wide { 2 } else { 1 })
        .row_highlight_style(Style::new().reversed())
        .block(block);
    frame.render_stateful_widget(table, area, &mut dashboard.neighbors);
}

fn draw_clients(frame: &mut Frame, area: Rect, connz: &Connz) {
    let row = |cells: [String; 8]| {
        let line = |(column, text): (usize, &String)| match printable(text) {
            text if column < 4 => Line::from(text),
            number => right(number),
        };
        Row::new(cells.iter().enumerate().map(line))
    };
    let widths =
        [Fill(1), Fill(1), Length(21), Length(3), Length(5), Length(7), Length(7), Length(8)];
    let table = Table::new(connz.connections.iter().map(clients::cells).map(row), widths)
        .header(row(clients::COLUMNS.map(str::to_owned)).dim())
        .block(panel("Clients").title(note(&format!("{}, busiest first", connz.total))));
    frame.render_widget(table, area);
}

fn neighbor_cells(neighbor: &Neighbor<'_>, status: &Status) -> [Line<'static>; 12] {
    let (peer, weakest) = (neighbor.peer, neighbor.weakest());
    let health = |state: &str| if state == "alive" { Color::Green } else { Color::Red };
    let lanes = if status.lanes.len() <= 8 {
        let mark = |lane| match neighbor.links.get(&lane) {
            Some(link) if link.state == "alive" => "●".green(),
            Some(_) => "?".red().bold(),
            None => "·".dark_gray(),
        };
        status.lanes.iter().map(|lane| mark(lane.lane)).collect()
    } else {
        format!("{} of {}", neighbor.links.len(), status.lanes.len())
            .fg(health(&weakest.state))
            .into()
    };
    let id = format!("{:.8}", peer.id);
    let bearer = weakest.bearer.to_string();
    [
        if peer.role == Role::Gateway { id.magenta().into() } else { id.into() },
        peer.address.to_string().into(),
        lanes,
        if weakest.udp_blocked { bearer.yellow().into() } else { bearer.into() },
        right(units::delay(neighbor.worst(|link| link.rtt_us as f64 / 1e6))),
        right(format!("{:.1}", neighbor.worst(|link| link.phi).min(99.9))),
        right(units::byte_rate(neighbor.total(|link| link.receive_rate) as f64)),
        right(units::byte_rate(neighbor.total(|link| link.send_rate) as f64)),
        right(units::delay(neighbor.worst(|link| link.lag_seconds))),
        right(units::count(neighbor.total(|link| link.lost_packets) as f64)),
        printable(&weakest.state).fg(health(&weakest.state)).into(),
        printable(&peer.cluster).into(),
    ]
}
