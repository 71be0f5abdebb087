//! A controller that says over HTTP why each of its hosts is stuck.
//!
//! ```text
//! cargo run --example explain
//! curl http://127.0.0.1:9185/                   # the queue and the limit, as tables
//! curl http://127.0.0.1:9185/hosts/host-12      # one host
//! curl -X POST http://127.0.0.1:9185/hosts/host-1   # reconcile it now, and say how that went
//! ```

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use keylane::{
    Action, AddOptions, Demand, KeyedMutex, Priority, ProvisioningLimit, WorkQueue, step_aside,
};
use tiny_http::{Method, Request, Response, Server};
use tokio::time::{sleep, timeout};

const HOSTS: u32 = 40;
const PROVISIONING_TAKES: Duration = Duration::from_secs(120);
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Parser)]
struct Flags {
    /// Where to listen. Errors and keys are shown to whoever can reach it.
    #[arg(long, default_value = "127.0.0.1:9185")]
    listen: SocketAddr,
}

struct Controller {
    queue: WorkQueue<u32>,
    ironic: ProvisioningLimit<u32>,
    chassis: KeyedMutex<u32>,
}

impl Controller {
    fn start() -> Result<Arc<Self>, keylane::ConfigError> {
        let builder = WorkQueue::builder().name("hosts").keep_times();
        let mut queue = builder.show_key(|host| format!("host-{host}")).build()?;
        queue.extend(0..HOSTS);
        let ironic = ProvisioningLimit::named("ironic", 20);
        ironic.set_scope_limit("zone", 3);

        let controller = Arc::new(Self { queue, ironic, chassis: KeyedMutex::new() });
        let this = controller.clone();
        tokio::spawn(controller.queue.run_owned(move |host| this.clone().reconcile(host)));
        Ok(controller)
    }

    /// The first few hosts each have a fault of their own.
    async fn reconcile(self: Arc<Self>, host: u32) -> Result<Action, &'static str> {
        match host {
            0 => return Ok(Action::give_up().because("no such image")),
            1 => return Err("quota exceeded"),
            2 | 3 => {
                let _chassis = step_aside(self.chassis.lock(0)).await;
                sleep(PROVISIONING_TAKES).await;
                return Ok(Action::requeue());
            }
            _ if self.ironic.holds(&host) => {
                self.ironic.release(&host);
                return Ok(Action::done());
            }
            _ => {}
        }
        let demand = Demand::new().scope("zone", format!("eu-{}", host % 2), 1);
        Ok(match self.ironic.admit_with(host, demand) {
            Ok(()) => Action::requeue_after(PROVISIONING_TAKES).because("writing the image"),
            Err(ticket) => Action::wait_for(ticket),
        })
    }

    async fn answer(&self, method: &Method, path: &str) -> (u16, String) {
        let host = path.strip_prefix("/hosts/host-").and_then(|host| host.parse().ok());
        match (method, host.filter(|&host| host < HOSTS)) {
            (Method::Get, None) if path == "/" => {
                (200, format!("{}\n\n{}", self.queue.snapshot(), self.ironic.snapshot()))
            }
            (Method::Get, Some(host)) => {
                let why = self.queue.explain(&host).map(|why| why.to_string());
                (200, why.unwrap_or("no run is owed".to_owned()))
            }
            (Method::Post, Some(host)) => {
                let urgent = AddOptions::new().priority(Priority::High);
                match timeout(PATIENCE, self.queue.add_and_wait_with(host, urgent)).await {
                    Ok(Ok(run)) => (200, format!("{:?} {:?}", run.outcome, run.reason)),
                    Ok(Err(not_run)) => (503, not_run.to_string()),
                    Err(_) => (202, "it has been added, and has not finished yet".to_owned()),
                }
            }
            _ => (404, "try / or /hosts/host-12".to_owned()),
        }
    }

    /// Answers each request on a thread of tokio's blocking pool, where a large snapshot holds up no
    /// handler.
    fn serve(self: Arc<Self>, server: Server) {
        let runtime = tokio::runtime::Handle::current();
        let respond = move |request: Request| {
            let (this, inner) = (self.clone(), runtime.clone());
            runtime.spawn_blocking(move || {
                let (status, text) = inner.block_on(this.answer(request.method(), request.url()));
                request.respond(Response::from_string(text + "\n").with_status_code(status))
            });
        };
        std::thread::spawn(move || server.incoming_requests().for_each(respond));
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let server = Server::http(Flags::parse().listen)?;
    println!("serving http://{}/", server.server_addr());
    Controller::start()?.serve(server);
    Ok(tokio::signal::ctrl_c().await?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn it_explains_and_reconciles_over_http() {
        let server = Server::http("127.0.0.1:0").unwrap();
        let address = server.server_addr().to_ip().unwrap();
        let controller = Controller::start().unwrap();
        controller.clone().serve(server);
        let ask = |request: &str| {
            let mut connection = std::net::TcpStream::connect(address).unwrap();
            write!(connection, "{request} HTTP/1.0\r\n\r\n").unwrap();
            let mut response = String::new();
            connection.read_to_string(&mut response).unwrap();
            response
        };

        assert!(ask("POST /hosts/host-0").ends_with("GiveUp Some(\"no such image\")\n"));
        assert!(ask("POST /hosts/host-1").ends_with("Error Some(\"quota exceeded\")\n"));
        assert!(ask("GET /hosts/host-1").contains("\"quota exceeded\""));
        controller.queue.add_and_wait(HOSTS - 1).await.unwrap();
        let tables = ask("GET /");
        assert!(tables.contains(" in all\n  host-0  given up"), "{tables}");
        assert!(tables.contains("whose zone \"eu-1\" has 3 of 3 in use"), "{tables}");
        assert!(ask("GET /hosts/host-40").contains("404"));
    }
}
