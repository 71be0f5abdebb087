//! Brings one store up to what is needed of it, by the cheapest means that proves it.
//!
//! It waits for the watch first. If the watch has not shown the goal after [`MAX_WAIT`], it asks
//! for a fresh list, which meets every need from before it began. It never gives up.

use std::time::Duration;

use tokio::time::{sleep, sleep_until, timeout};

use super::needs::{Expected, Needs};
use crate::ObjectKey;
use crate::controller::source::View;
use crate::controller::watch::{Awaited, Collection, Listing, Moment};

/// How long a watch has to show what the server is known to have, before a fresh list replaces it.
pub const MAX_WAIT: Duration = Duration::from_secs(10);

const FIRST_RETRY: Duration = Duration::from_millis(250);

/// Asks the server about each object whose expected state is unknown, and makes the answer the
/// goal.
pub async fn ask(view: &View, needs: &mut Needs) -> kube::Result<()> {
    let Some(server) = view.server.as_ref().filter(|_| needs.unsettled_until.is_none()) else {
        return Ok(());
    };
    while let Some((key, _)) = needs.objects.iter().find(|(_, it)| it.is_unknown()).cloned() {
        let Listing { revision, mut objects } =
            server.find(&key, MAX_WAIT).await.inspect_err(|error| {
                tracing::warn!(object = %key, %error, "cannot ask whether the cache is up to date");
            })?;
        let any_of_its_name = || ObjectKey::new(key.namespace(), key.name(), "");
        needs.objects.retain(|(other, _)| *other != key);
        match objects.pop().map(|found| (found.revision(), found)) {
            Some((Some(revision), _)) => needs.reach(&key, revision),
            Some((None, found)) => {
                needs.expect(key, Expected::Version(found.version.unwrap_or_default()));
            }
            None => needs.expect(any_of_its_name(), gone_by(revision)),
        }
    }
    Ok(())
}

/// What is expected of an object that a list at `revision` lacks. It may come back later.
fn gone_by(revision: Option<u64>) -> Expected {
    revision.map_or(Expected::GONE, |revision| Expected::NoneOlder(revision.saturating_add(1)))
}

/// Returns once the store meets `needs`, however long that takes.
pub async fn meet(view: &View, needs: &mut Needs) {
    if let Some(time) = needs.unsettled_until {
        sleep_until(time).await;
    }
    if needs.prune(view) {
        return;
    }
    if let Some(moment) = needs.everything {
        cover(view, moment, MAX_WAIT).await;
        needs.prune(view);
    }
    let shown = async {
        let mut pause = FIRST_RETRY;
        while ask(view, needs).await.is_err() && !needs.prune(view) {
            sleep(pause).await;
            pause *= 2;
        }
        view.progress().until(|| needs.awaited(view)).await;
    };
    if timeout(MAX_WAIT, shown).await.is_ok() {
        return;
    }
    if view.server.is_some() {
        request_relist(view, needs.since);
    } else {
        let kind = &view.source.kind;
        tracing::warn!(kind, "a stream has not shown a write for {MAX_WAIT:?}");
        // It may not select the new object at all. Those that its store has, it is sure to show.
        needs.revision = 0;
    }
    view.progress().until(|| needs.awaited(view)).await;
}

/// Returns once the store shows all that was written before `moment`. A stream cannot be checked.
pub async fn cover(view: &View, moment: Moment, max_wait: Duration) {
    let (Some(server), progress) = (&view.server, view.progress()) else { return };
    view.source.until_tried().await;
    let check = async {
        let _only_comparison = progress.comparison.lock().await;
        if !progress.is_relist_wanted() && comparison(view, server, max_wait).await {
            return;
        }
        request_relist(view, moment);
    };
    let covered = || progress.until(|| (!progress.covers(moment)).then_some(Awaited::OnlyAList));
    tokio::select! {
        biased;
        () = covered() => {}
        () = check => covered().await,
    }
}

/// [`cover`], unless the watch is out of reach and the work can go on without it. It is then left
/// behind, and only the runs that depend on it wait.
pub async fn cover_or_leave_behind(view: &View, moment: Moment, max_wait: Duration) {
    tokio::select! {
        biased;
        () = cover(view, moment, max_wait) => {}
        () = view.source.until(|source| source.can_go_without(&view.watch)) => {
            view.progress().leave_behind(moment);
            request_relist(view, moment);
        }
    }
}

/// Lists the objects' versions, and waits for the watch to show those. Returns whether it has.
///
/// The list's own revision would not do as a goal: it counts the writes to all kinds, and a watch
/// reaches it only with its next event.
async fn comparison(view: &View, server: &Collection, max_wait: Duration) -> bool {
    let (began, progress) = (Moment::now(), view.progress());
    let listing = server.list(view.watch.open_deadline()).await;
    // The relist that follows a failure reports its own.
    let Ok(Listing { revision: Some(revision), objects }) = listing else { return false };
    let Some(newest) = objects.iter().try_fold(0, |newest, it| Some(it.revision()?.max(newest)))
    else {
        return false;
    };
    let listed = objects.into_iter().map(|it| it.key).collect();
    let shown = async {
        let changes = Needs { since: began, revision: newest, ..Needs::default() };
        progress.until(|| changes.awaited(view)).await;
        // A relist may have overtaken us, and be older than `revision`.
        if progress.covers(began) {
            return;
        }
        // The store has every listed object now. Any other up to that revision was deleted, so wait
        // until it has left the store.
        for key in view.rule_out_others(&listed, revision) {
            let objects = vec![(key, gone_by(Some(revision)))];
            let delete = Needs { since: began, objects, ..Needs::default() };
            progress.until(|| delete.awaited(view)).await;
        }
        progress.record_comparison(began);
    };
    timeout(max_wait, shown).await.is_ok()
}

fn request_relist(view: &View, moment: Moment) {
    if !view.progress().is_relist_wanted() {
        let path = &view.watch.path;
        tracing::info!(path, "listing again, because the watch is not known to be up to date");
    }
    view.progress().request_relist(moment);
}
