//! Random runs of two queues, and callers outside them, at one throttle and one adaptive limit.

use arbitrary::Arbitrary;

use super::*;
use crate::support;

const BURST: u32 = 2;
const KEYS: u8 = 3;

#[derive(Arbitrary, Debug, Clone, Copy, PartialEq)]
enum Wait {
    Aside,
    Plain,
    /// It asks to lend its worker, and cannot.
    BesideATimer,
    GivesUp {
        after_turns: u8,
    },
    Twice,
    OutsideARun,
}

#[derive(Arbitrary, Debug, Clone, Copy)]
struct Request {
    in_second_queue: bool,
    tenant: u8,
    priority: u8,
    /// With none it asks the limit.
    keys: [Option<(u8, bool)>; 2],
    wait: Wait,
    after_millis: u8,
    work_millis: u8,
    /// It first pauses its queue, or resumes it.
    toggles_pause: (bool, bool, bool),
}

#[derive(Clone)]
struct Backend {
    throttle: Throttle<u8>,
    limit: AdaptiveLimit<()>,
    /// The backend's own count of each key's requests, and of the limit's calls.
    quota: Throttle<u8>,
    in_flight: Arc<tokio::sync::Semaphore>,
    is_paused: Arc<Mutex<[bool; 2]>>,
}

impl Backend {
    async fn pass(&self, request: Request) {
        let charges = request
            .keys
            .iter()
            .flatten()
            .map(|&(key, is_heavy)| (key % KEYS, 1 + u32::from(is_heavy)));
        if charges.clone().count() == 0 {
            let permit = self.limit.acquire(()).await;
            let call = self.in_flight.clone().try_acquire_owned().expect("over the limit");
            tokio::spawn(async move {
                sleep(TURN).await;
                drop((call, permit));
            });
        } else if self.throttle.acquire_all(charges.clone().collect::<Vec<_>>()).await.is_ok() {
            self.quota.try_acquire_all(charges).expect("over the rate");
        } else {
            return;
        }
        self.throttle.check_invariants();
        let is_paused = self.is_paused.lock().unwrap()[usize::from(request.in_second_queue)];
        assert!(!is_paused || request.wait == Wait::OutsideARun, "a run passed in a pause");
    }

    async fn handle(self, request: Request) {
        match request.wait {
            Wait::Aside => step_aside(self.pass(request)).await,
            Wait::Plain | Wait::OutsideARun => self.pass(request).await,
            Wait::BesideATimer => {
                timeout(secs(86_400), step_aside(self.pass(request))).await.unwrap()
            }
            Wait::GivesUp { after_turns } => {
                let patience = TURN * u32::from(after_turns % 8);
                _ = step_aside(timeout(patience, self.pass(request))).await;
            }
            Wait::Twice => {
                _ = tokio::join!(step_aside(self.pass(request)), step_aside(self.pass(request)))
            }
        }
        sleep(millis(request.work_millis.into())).await;
    }
}

async fn check(requests: Vec<Request>) {
    let rate = Rate::bucket(10, secs(1), BURST);
    let backend = Backend {
        throttle: Throttle::new(rate).unwrap(),
        limit: AdaptiveLimit::new(Adaptive::between(1, 1)).unwrap(),
        quota: Throttle::new(rate).unwrap(),
        in_flight: Arc::new(tokio::sync::Semaphore::new(1)),
        is_paused: Arc::default(),
    };
    let done = Calls::new();
    let handle = {
        let (backend, requests, done) = (backend.clone(), requests.clone(), done.clone());
        move |key: Key| {
            let (handled, done) = (backend.clone().handle(requests[key.1 as usize]), done.clone());
            async move {
                handled.await;
                done.note(key);
                Action::done()
            }
        }
    };
    // A run that panics must not get a second chance.
    let never = keylane::Backoff::exponential(secs(86_400), secs(86_400));
    let queues =
        [1, 3].map(|workers| serve(fair().concurrency(workers).backoff(never), handle.clone()));
    let set_paused = |queue: usize, is_paused: bool| {
        backend.is_paused.lock().unwrap()[queue] = is_paused;
        if is_paused { queues[queue].pause() } else { queues[queue].resume() }
    };
    let of_queue = |queue: usize| {
        let is_its = move |it: &Request| {
            usize::from(it.in_second_queue) == queue || it.wait == Wait::OutsideARun
        };
        Vec::from_iter((0..).zip(&requests).filter(|(_, it)| is_its(it)).map(|(number, _)| number))
    };

    for (number, request) in (0..).zip(&requests) {
        let (queue, key) =
            (usize::from(request.in_second_queue), (char::from(request.tenant % 3), number));
        if request.toggles_pause == (true, true, true) {
            let was_paused = backend.is_paused.lock().unwrap()[queue];
            set_paused(queue, !was_paused);
        }
        if request.wait == Wait::OutsideARun {
            tokio::spawn(handle(key));
        } else {
            let priority = [Priority::Low, Priority::Normal, Priority::High]
                [usize::from(request.priority % 3)];
            queues[queue].add_with(key, AddOptions::new().priority(priority));
        }
        sleep(millis(u64::from(request.after_millis % 32))).await;
    }

    // Even one at a time, each needs at most two turns for each of two waits, and then its work.
    let longest = (TURN * 2 * BURST + millis(255)) * requests.len() as u32;
    for queue in 0..2 {
        // The second may still be paused while the first has to finish.
        set_paused(queue, false);
        sleep(longest).await;
        let done = Vec::from_iter(done.all().iter().map(|call| call.0.1));
        let stuck =
            Vec::from_iter(of_queue(queue).into_iter().filter(|number| !done.contains(number)));
        assert!(stuck.is_empty(), "{stuck:?} are stuck");
    }
    sleep(secs(1)).await;
    assert!(backend.throttle.is_empty() && backend.limit.explain(&()).waiting == 0);
}

proptest::proptest! {
    #![proptest_config(support::seeded(400))]

    #[test]
    fn any_load_keeps_the_caps_and_the_pauses_and_nobody_is_stuck(requests in support::sequences(40)) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(check(requests));
    }
}
