//! Decides which tests may run programs at the same time.
//!
//! Ranks busy-wait, so two runs on the same cores take much longer together than one after the other. By default, only
//! one test therefore runs programs at a time. A test that mostly waits for a timeout calls [`run_in_background`].

use std::cell::RefCell;
use std::fmt::Debug;
use std::rc::{Rc, Weak};
use std::sync::{Mutex, PoisonError, RwLock};
use std::thread;

/// Held by the one test that may keep the cores busy.
static CORES: Mutex<()> = Mutex::new(());
/// Locked for reading by each test in [`run_in_background`], and for writing by a test in [`run_alone`].
static BACKGROUND: RwLock<()> = RwLock::new(());

thread_local! {
    /// The permit that this thread holds. All its commands share it, so that it can start several at once.
    static HELD: RefCell<Option<Weak<dyn LockGuards>>> = RefCell::default();
}

/// Type-erased lock guards, which a permit keeps only to release them when it is dropped.
pub(crate) trait LockGuards {}
impl<T> LockGuards for T {}

/// The right to run programs. It lasts until its last clone is dropped.
pub(crate) type Permit = Rc<dyn LockGuards>;

/// Returns this thread's permit. If it has none, waits until the cores are free.
pub(super) fn permit() -> Permit {
    held_permit().unwrap_or_else(|| hold(CORES.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// Lets this test's commands run at the same time as those of other tests, until the permit is dropped.
#[must_use]
pub(crate) fn run_in_background() -> Permit {
    hold(BACKGROUND.read().unwrap_or_else(PoisonError::into_inner))
}

/// Waits until no other test is running a program, not even in the background, and blocks them until the permit is
/// dropped. This is for tests of CPU placement, which depends on the other runs on the node.
#[must_use]
pub(crate) fn run_alone() -> Permit {
    let background = BACKGROUND.write().unwrap_or_else(PoisonError::into_inner);
    hold((background, permit()))
}

/// Runs each case in its own thread under this test's permit, so that their timeouts elapse at the same time. Each
/// thread is named after its case, which a failed assertion therefore prints.
pub(crate) fn in_parallel<T: Debug + Send>(cases: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
    let _permit = permit();
    thread::scope(|scope| {
        for case in cases {
            let builder = thread::Builder::new().name(format!("{case:?}"));
            let run_case = || {
                let _inherited = hold(());
                run(case);
            };
            builder.spawn_scoped(scope, run_case).unwrap();
        }
    });
}

fn held_permit() -> Option<Permit> {
    HELD.with_borrow(|held| held.as_ref()?.upgrade())
}

fn hold(guards: impl LockGuards + 'static) -> Permit {
    let permit: Permit = Rc::new(guards);
    HELD.set(Some(Rc::downgrade(&permit)));
    permit
}
