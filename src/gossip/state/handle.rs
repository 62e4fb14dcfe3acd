//! Shared state as the rest of a node sees it, from any thread.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use super::entry::OVERHEAD;
use super::values::Values;
use super::{Config, Member, MemberEvent};
use crate::gossip::{NodeId, Profile};

const MAX_KEY: usize = 1100;
pub(super) const MAX_VALUE: usize = 64 << 10;
/// What one node's reserved entries may take.
const MAX_OWN_BYTES: usize = 8 << 20;

/// Gives a thread that sleeps another turn.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

/// What a node learns from the world as it starts.
#[derive(Clone, Debug, Default)]
pub struct Boot {
    /// The host's name.
    pub host: Option<String>,
    /// What the wall clock read when the node's clock read zero. It is never read again.
    pub epoch: Duration,
    /// A random number.
    pub life: u16,
}

/// A reserved entry is too large, or this node has too many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no room for the entry")]
pub struct Full;

/// What a [`Watcher`] is told. Members of other clusters are included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// A node has written or deleted one of its reserved entries. It may come before the node has joined.
    Entry {
        /// Whose it is.
        node: NodeId,
        /// Its key.
        key: Arc<[u8]>,
        /// `None` if it was deleted.
        value: Option<Arc<[u8]>>,
    },
    /// Something has happened to a member. The entries of one that has failed stay, since it may return.
    Member(MemberEvent, Arc<Member>),
    /// A member that had left or failed has aged out, and its entries are deleted.
    Forgotten(NodeId),
    /// The watcher fell too far behind. All that is known follows afresh.
    Reset,
}

/// What waits for lane 0.
#[derive(Default)]
pub(super) struct Mail {
    /// This node's reserved entries as they should be, and the keys that have changed.
    pub own: BTreeMap<Vec<u8>, Vec<u8>>,
    pub changed: BTreeSet<Vec<u8>>,
    own_bytes: usize,
    pub tags: Option<BTreeMap<String, String>>,
    /// The watchers that have yet to be told what other nodes have written, and all watchers.
    pub newcomers: Vec<Arc<Inbox>>,
    watchers: Vec<Weak<Inbox>>,
}

impl Mail {
    /// This node's own writes reach its watchers at once, so that what follows on any shard sees them.
    fn note(&mut self, node: NodeId, key: &[u8], value: Option<&[u8]>) {
        self.changed.insert(key.to_vec());
        let change = Change::Entry { node, key: key.into(), value: value.map(Arc::from) };
        self.watchers
            .retain(|it| it.upgrade().map(|inbox| inbox.extend([change.clone()])).is_some());
    }

    fn replay(&mut self, node: NodeId, inbox: Arc<Inbox>) {
        inbox.extend(self.own.iter().map(|(key, value)| Change::Entry {
            node,
            key: key[..].into(),
            value: Some(value[..].into()),
        }));
        self.newcomers.push(inbox);
    }
}

struct Shared {
    config: Config,
    name: String,
    values: Values,
    mail: Mutex<Mail>,
    has_mail: AtomicBool,
    wake: Wake,
}

/// A node's shared state. Lane 0 keeps it the same as its neighbours'.
#[derive(Clone)]
pub struct State(Arc<Shared>);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    /// `config` has been validated, and `wake` gives lane 0 a turn.
    pub fn new(profile: &Profile, config: Config, boot: Boot, wake: Wake) -> Self {
        let (values, has_mail) = (Values::new(profile, &config, &boot), AtomicBool::new(false));
        let name = config.name_on(boot.host.as_deref());
        Self(Arc::new(Shared { config, name, values, mail: Mutex::default(), has_mail, wake }))
    }

    /// Writes one of this node's reserved entries. Neither the key nor the value may be empty.
    /// This node's watchers have it when the call returns.
    pub fn put(&self, key: &[u8], value: &[u8]) -> Result<(), Full> {
        if !(1..=MAX_KEY).contains(&key.len()) || !(1..=MAX_VALUE).contains(&value.len()) {
            return Err(Full);
        }
        self.post(|mail| {
            let old = mail.own.get(key).map_or(0, |old| size(key, old));
            let bytes = mail.own_bytes - old + size(key, value);
            if bytes > MAX_OWN_BYTES {
                return Err(Full);
            }
            mail.own_bytes = bytes;
            mail.own.insert(key.to_vec(), value.to_vec());
            mail.note(self.id(), key, Some(value));
            Ok(())
        })
    }

    /// Deletes one of this node's reserved entries.
    pub fn delete(&self, key: &[u8]) {
        self.post(|mail| {
            if let Some((key, old)) = mail.own.remove_entry(key) {
                mail.own_bytes -= size(&key, &old);
                mail.note(self.id(), &key, None);
            }
        });
    }

    /// Replaces this node's tags.
    pub fn set_tags(&self, tags: BTreeMap<String, String>) {
        self.post(|mail| mail.tags = Some(tags));
    }

    /// Observes the members that are alive and all reserved entries, and then their changes.
    /// `wake` is called when there is something to poll.
    pub fn watch(&self, wake: Wake) -> Watcher {
        let inbox = Arc::new(Inbox { changes: Mutex::default(), has_changes: false.into(), wake });
        self.post(|mail| {
            mail.watchers.push(Arc::downgrade(&inbox));
            mail.replay(self.id(), inbox.clone());
        });
        Watcher { inbox, taken: VecDeque::new() }
    }

    /// Starts a watcher afresh that has fallen too far behind.
    pub(super) fn reset(&self, inbox: Arc<Inbox>) {
        self.post(|mail| {
            *lock(&inbox.changes) = [Change::Reset].into();
            mail.replay(self.id(), inbox);
        });
    }

    fn id(&self) -> NodeId {
        self.0.values.origin()
    }

    /// The retained values.
    pub fn values(&self) -> &Values {
        &self.0.values
    }

    pub(super) fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    fn post<T>(&self, write: impl FnOnce(&mut Mail) -> T) -> T {
        let outcome = write(&mut lock(&self.0.mail));
        if !self.0.has_mail.swap(true, Ordering::AcqRel) {
            (self.0.wake)();
        }
        outcome
    }

    /// Whether lane 0 needs a turn.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.0.has_mail.load(Ordering::Acquire)
    }

    /// The caller must deal with all of it. What is posted later raises the flag again.
    pub(super) fn take_mail(&self) -> MutexGuard<'_, Mail> {
        self.0.has_mail.swap(false, Ordering::AcqRel);
        lock(&self.0.mail)
    }
}

fn size(key: &[u8], value: &[u8]) -> usize {
    OVERHEAD + key.len() + value.len()
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("name", &self.0.name).finish_non_exhaustive()
    }
}

/// Lane 0's end of a [`Watcher`].
pub(super) struct Inbox {
    changes: Mutex<VecDeque<Change>>,
    has_changes: AtomicBool,
    wake: Wake,
}

impl Inbox {
    pub fn extend(&self, changes: impl IntoIterator<Item = Change>) {
        lock(&self.changes).extend(changes);
        if !self.has_changes.swap(true, Ordering::AcqRel) {
            (self.wake)();
        }
    }

    pub fn len(&self) -> usize {
        lock(&self.changes).len()
    }
}

/// Observes members and reserved entries. [`State::watch`] makes one.
pub struct Watcher {
    inbox: Arc<Inbox>,
    taken: VecDeque<Change>,
}

impl Watcher {
    /// Whether [`Watcher::poll`] may have something.
    #[inline(always)]
    pub fn has_changes(&self) -> bool {
        !self.taken.is_empty() || self.inbox.has_changes.load(Ordering::Acquire)
    }

    /// The next change. It takes no lock while there is none.
    pub fn poll(&mut self) -> Option<Change> {
        if self.taken.is_empty() && self.inbox.has_changes.load(Ordering::Acquire) {
            self.inbox.has_changes.swap(false, Ordering::AcqRel);
            self.taken = std::mem::take(&mut lock(&self.inbox.changes));
        }
        self.taken.pop_front()
    }
}
