//! Booting VMs when a few are stragglers, with and without spares.

use std::time::Duration;

use fastrand::Rng;
use keylane::{Phase, Pool};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::Flags;
use crate::chart::{BEFORE, CURED, Panel, Series};
use crate::sim::{CHECKED, between, simulate};
use crate::table::{Table, rounded, seconds};

struct Boot {
    /// Until the demand was served.
    took: Duration,
    /// The VMs that the pool then listed as not needed. The stragglers have the lowest numbers.
    surplus: Vec<u64>,
}

async fn boot(flags: &Flags, spare: u32, seed: u64) -> Boot {
    let (demand, spare) = (u64::from(flags.vms), u64::from(spare));
    let pool = Pool::builder(demand + spare).spare(spare).build().expect(CHECKED);
    let mut rng = Rng::with_seed(seed);
    let start = Instant::now();

    let mut booting = JoinSet::new();
    for vm in 0..pool.shortfall(demand) {
        pool.request(vm, 1).expect("a shortfall fits");
        let usual = between(&mut rng, flags.boot_time, flags.boot_time + flags.boot_spread);
        let boot_time = if vm < flags.stragglers.into() { flags.straggler_boot } else { usual };
        let pool = pool.clone();
        booting.spawn(async move {
            sleep(boot_time).await;
            pool.set_phase(&vm, Phase::Running);
        });
    }
    while pool.stats().running < demand {
        booting.join_next().await;
    }
    let mut surplus: Vec<_> = pool.surplus(demand).into_iter().map(|vm| vm.key).collect();
    surplus.sort_unstable();
    Boot { took: start.elapsed(), surplus }
}

pub fn compare(flags: &Flags, seed: u64) -> (Table, Panel) {
    let Flags { vms, stragglers, straggler_boot, .. } = *flags;
    let mut table = Table::new(
        format!("throttle: {vms} VMs, of which {stragglers} take {}", seconds(straggler_boot)),
        &["Spare", "All serve", "Surplus", "Stragglers in the surplus"],
    );
    let mut bars = Vec::new();
    for (spare, color) in [(0, BEFORE), (flags.spare, CURED)] {
        let Boot { took, surplus } = simulate(boot(flags, spare, seed));
        let slow = surplus.iter().filter(|&&vm| vm < stragglers.into()).count();
        table.row(&[&spare, &seconds(took), &surplus.len(), &slow]);
        bars.push(Series::new(format!("{spare} spare"), color, rounded(took)));
    }
    let title = format!("{vms} VMs, {stragglers} of them slow");
    (table, Panel::bars(title, "Time until the demand is served (s)", bars))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;

    #[test]
    fn without_spares_the_stragglers_set_the_time() {
        let Boot { took, surplus } = simulate(boot(&defaults(), 0, DEFAULT_SEED));
        assert_eq!((took, surplus), (Duration::from_secs(2400), vec![]));
    }

    #[test]
    fn spares_serve_the_demand_and_leave_the_stragglers_as_surplus() {
        let Boot { took, surplus } = simulate(boot(&defaults(), 2, DEFAULT_SEED));
        assert!(took <= Duration::from_secs(300), "it took {took:?}");
        assert_eq!(surplus, [0, 1]);
    }
}
