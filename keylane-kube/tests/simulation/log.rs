//! Stamps the log with the simulated time and the replica, and notices panics in any task.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Once;
use std::time::Duration;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;

thread_local! {
    /// The simulated time, and the number of the process whose turn it is.
    pub static NOW: Cell<(Duration, Option<usize>)> = Cell::default();
    pub static PANICS: RefCell<Vec<String>> = RefCell::default();
}

pub fn stamp() -> String {
    match NOW.get() {
        (time, Some(process)) => format!("{time:8.3?} p{process}"),
        (time, None) => format!("{time:8.3?}"),
    }
}

pub fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let timer: fn(&mut Writer<'_>) -> fmt::Result = |writer| writer.write_str(&stamp());
        if let Ok(filter) = EnvFilter::try_from_default_env() {
            let log = tracing_subscriber::fmt().with_env_filter(filter).with_timer(timer);
            log.with_test_writer().init();
        }
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if panic.payload_as_str() == Some(crate::gadgets::PLANNED_PANIC) {
                return;
            }
            PANICS.with_borrow_mut(|panics| panics.push(panic.to_string()));
            print(panic);
        }));
    });
}
