//! `bruit top`: a live dashboard of one node.

mod history;
mod panels;

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam::channel::{self, Receiver};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::widgets::TableState;
use signal_hook::consts::{SIGINT, SIGTERM};

use self::history::History;
use super::Usage;
use super::admin_port::AdminPort;
use crate::admin::{Connz, Status};
use crate::settings::Value;

/// How long to wait for a key before looking for a new status.
const KEY_WAIT: Duration = Duration::from_millis(50);
const BUSIEST_CLIENTS: &str = "/connz?sort=load&limit=100";
const PAGE_ROWS: u16 = 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: AdminPort,
    /// The time between two looks at the node
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = <Duration as Value>::parse)]
    interval: Duration,
}

/// All that is on the screen.
struct Dashboard {
    history: History,
    /// Why the latest look at the node failed.
    fault: Option<String>,
    is_paused: bool,
    neighbors: TableState,
    clients: Connz,
    /// Whether the clients have the neighbours' room too.
    is_on_clients: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if !std::io::stdout().is_terminal() {
        let advice = "top needs a terminal; `bruit status` prints to a file or a pipe";
        return Err(Usage(advice.to_owned()).into());
    }
    let history = History::new(args.node.status()?);
    let dashboard = Dashboard {
        history,
        fault: None,
        is_paused: false,
        neighbors: TableState::default(),
        clients: Connz::default(),
        is_on_clients: false,
    };

    // A node that hangs must not hang the keyboard, so another thread does the asking.
    let (sender, statuses) = channel::bounded(1);
    std::thread::spawn(move || {
        std::thread::sleep(args.interval.min(5 * KEY_WAIT));
        // A node may keep its clients to itself.
        let clients = || args.node.get(BUSIEST_CLIENTS).unwrap_or_default();
        while sender.send(args.node.status().map(|status| (status, clients()))).is_ok() {
            std::thread::sleep(args.interval.max(KEY_WAIT));
        }
    });
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }

    let outcome = dashboard.show(&mut ratatui::try_init()?, &statuses, &stop);
    ratatui::try_restore()?;
    outcome
}

impl Dashboard {
    fn show(
        mut self,
        terminal: &mut DefaultTerminal,
        statuses: &Receiver<anyhow::Result<(Status, Connz)>>,
        stop: &AtomicBool,
    ) -> anyhow::Result<()> {
        let mut is_stale = true;
        while !stop.load(Ordering::Relaxed) {
            if is_stale {
                terminal.draw(|frame| panels::draw(frame, &mut self))?;
            }
            is_stale = event::poll(KEY_WAIT)?;
            if is_stale && !self.handle_event(&event::read()?) {
                break;
            }
            if let Some(look) = statuses.try_recv().ok().filter(|_| !self.is_paused) {
                self.fault = look
                    .map(|(status, clients)| {
                        self.history.add(status);
                        self.clients = clients;
                    })
                    .err()
                    .map(|e| format!("{e:#}"));
                is_stale = true;
            }
        }
        Ok(())
    }

    /// Returns false to quit.
    fn handle_event(&mut self, event: &Event) -> bool {
        let Some(key) = event.as_key_press_event() else { return true };
        match key.code {
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return false,
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return false,
            KeyCode::Char('c') => self.is_on_clients = !self.is_on_clients,
            KeyCode::Char(' ') => self.is_paused = !self.is_paused,
            KeyCode::Down | KeyCode::Char('j') => self.neighbors.select_next(),
            KeyCode::Up | KeyCode::Char('k') => self.neighbors.select_previous(),
            KeyCode::PageDown => self.neighbors.scroll_down_by(PAGE_ROWS),
            KeyCode::PageUp => self.neighbors.scroll_up_by(PAGE_ROWS),
            _ => {}
        }
        true
    }
}
