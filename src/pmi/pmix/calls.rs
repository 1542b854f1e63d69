//! The daemon's replies to libpmix, in terms of the requests that every wire protocol shares.

use std::sync::Arc;

use bytes::Bytes;
use stanchion_actors::RankInput;
use stanchion_protocol::{Answer, End, Gathered, Group, Question, Rank, RankSet, Request, codec};

use super::Server;
use super::messages::{App, Call, Infos, Name, Refusal, Reply, Value};

const GROUP_DATA: &str = "pmix.grp.endpt";
const PERSIST_UNTIL_READ: Value = Value::U32(1);

fn concatenated(gathered: &Gathered) -> Value {
    Value::Bytes(
        gathered.data.iter().map(|(_, data)| &data[..]).collect::<Vec<_>>().concat().into(),
    )
}

impl Server {
    pub(super) async fn answer(&self, call: Call) -> Reply {
        match call {
            Call::Finalized(name) => {
                let rank = self.rank(&name).await?;
                self.finalized.borrow_mut().insert(rank);
                self.generation.tell_rank(rank, RankInput::Finalized);
            }
            Call::Abort(name, code) => {
                let rank = self.rank(&name).await?;
                let last_words = self.generation.last_words(rank);
                self.generation.tell_rank(
                    rank,
                    RankInput::Aborted { end: End::CalledAbort(code), last_words },
                );
            }
            Call::Log(name, infos) => {
                let rank = self.rank(&name).await?;
                match (self.generation.running.borrow().get(&rank), infos.get("pmix.log.stderr")) {
                    (Some(process), Some(Value::Text(text))) => process.stderr.add(text.clone()),
                    _ => return Err(Refusal::NotSupported),
                }
            }
            Call::Fence(members, data) => {
                let gathered = self.collect("fence", self.ranks(&members).await?, data).await?;
                return Ok(Some(concatenated(&gathered)));
            }
            Call::Connect(members) => {
                let members = self.ranks(&members).await?;
                self.collect("connect", members.clone(), Bytes::new()).await?;
                *self.connected.borrow_mut() |= &members;
            }
            Call::Disconnect(members) => {
                self.collect("disconnect", self.ranks(&members).await?, Bytes::new()).await?;
            }
            Call::MakeGroup(name, members, infos) => {
                return self.make_group(&name, members, &infos).await;
            }
            Call::Fetch(owner) => return self.fetch_from_afar(&owner).await,
            Call::Publish(name, infos) => self.publish(self.rank(&name).await?, infos).await?,
            Call::Lookup(name, keys, infos) => {
                let wait = infos.get("pmix.wait").is_some_and(|wait| *wait != Value::Bool(false));
                return self.look_up(self.rank(&name).await?, keys, wait).await;
            }
            Call::Unpublish(name, keys) => {
                let rank = self.rank(&name).await?;
                for name in keys {
                    self.ask(rank, Question::Unpublish { name }, Refusal::NotFound).await?;
                }
            }
            Call::Spawn(name, apps) => return self.spawn(self.rank(&name).await?, apps).await,
        }
        Ok(None)
    }

    async fn rank(&self, name: &Name) -> Result<Rank, Refusal> {
        self.generation.rank_named(name).await.ok_or(Refusal::NotFound)
    }

    async fn ranks(&self, names: &[Name]) -> Result<RankSet, Refusal> {
        let mut ranks = Vec::new();
        for name in names {
            ranks.extend(self.generation.ranks_named(name).await.ok_or(Refusal::NotFound)?.iter());
        }
        ranks.sort_unstable();
        Ok(ranks.into_iter().collect())
    }

    async fn ask(&self, rank: Rank, question: Question, or: Refusal) -> Result<Answer, Refusal> {
        match self.generation.ask(rank, Request::Ask(question)).await {
            Some(Answer::Refused(_)) | None => Err(or),
            Some(answer) => Ok(answer),
        }
    }

    /// libpmix has gathered this host's living members, so they enter as one.
    async fn collect(
        &self,
        tag: &str,
        all: RankSet,
        data: Bytes,
    ) -> Result<Arc<Gathered>, Refusal> {
        let here = self.generation.plan().ranks_on(self.generation.host);
        let ranks = &(&all & &here) - &self.lost.borrow();
        let speaker = ranks.first().ok_or(Refusal::Unreachable)?;
        let group = Group { ranks: all, tag: format!("pmix {tag}") };
        match self.generation.ask(speaker, Request::Collect { group, ranks, data }).await {
            Some(Answer::Gathered(gathered)) => Ok(gathered),
            _ => Err(Refusal::Unreachable),
        }
    }

    /// MPI sessions make a group for each communicator, and take its context from here.
    async fn make_group(&self, name: &str, members: Vec<Name>, infos: &Infos) -> Reply {
        let data = match infos.get(GROUP_DATA) {
            Some(Value::Bytes(data)) => data.clone(),
            _ => Bytes::new(),
        };
        let ranks = self.ranks(&members).await?;
        let gathered = self.collect(&format!("group {name}"), ranks, data).await?;
        let mut results = Infos::from([
            // Open MPI's own contexts count up from 0.
            ("pmix.grp.ctxid", Value::Size((u32::MAX - gathered.serial) as usize)),
            ("pmix.grp.mbrs", Value::Names(members)),
        ]);
        if !gathered.data.is_empty() {
            results.push(GROUP_DATA, concatenated(&gathered));
        }
        Ok(Some(Value::Infos(results)))
    }

    async fn fetch_from_afar(&self, owner: &Name) -> Reply {
        let rank = self.rank(owner).await?;
        // libpmix does not say who wants it.
        let asker = self.generation.plan().ranks_on(self.generation.host).first();
        let asker = asker.ok_or(Refusal::NotFound)?;
        match self.ask(asker, Question::Fetch { rank }, Refusal::NotFound).await? {
            Answer::Value(data) => Ok(Some(Value::Bytes(data))),
            _ => Err(Refusal::NotFound),
        }
    }

    async fn publish(&self, rank: Rank, infos: Infos) -> Result<(), Refusal> {
        let once = infos.get("pmix.persist") == Some(&PERSIST_UNTIL_READ);
        let mut entries = infos.0;
        entries.retain(|(key, _)| !key.starts_with("pmix."));
        if entries.is_empty() {
            return Err(Refusal::BadParameter);
        }
        for (name, value) in entries {
            let value = codec::encode(&value).into();
            self.ask(rank, Question::Publish { name, value, once }, Refusal::Exists).await?;
        }
        Ok(())
    }

    async fn look_up(&self, rank: Rank, keys: Vec<String>, wait: bool) -> Reply {
        let mut found = Infos::default();
        for name in keys {
            let question = Question::Lookup { name: name.clone(), wait };
            let answer = tokio::select! {
                biased;
                answer = self.ask(rank, question, Refusal::NotFound) => answer?,
                () = self.generation.until(|| self.has_lost_its_partner(rank)), if wait => {
                    return Err(Refusal::Unreachable);
                }
            };
            let Answer::Value(value) = answer else { return Err(Refusal::NotFound) };
            found.push(&name, codec::decode(&value).or(Err(Refusal::NotFound))?);
        }
        Ok(Some(Value::Infos(found)))
    }

    /// After a spawn, the parent and the first child each wait for a name from the other.
    fn has_lost_its_partner(&self, rank: Rank) -> bool {
        let (plan, dead) = (self.generation.plan(), self.generation.dead.borrow());
        let (connected, mut abandoned) = (self.connected.borrow(), self.abandoned.borrow_mut());
        let mut spawns = plan.worlds.iter().filter_map(|world| Some((world.parent?, world)));
        let broken = spawns.find(|(parent, world)| {
            !connected.contains(world.first)
                && !abandoned.contains(world.first)
                && (rank == *parent && dead.intersects(&world.ranks())
                    || rank == world.first && dead.contains(*parent))
        });
        broken.inspect(|(_, world)| abandoned.insert(world.first)).is_some()
    }

    async fn spawn(&self, parent: Rank, apps: Vec<App>) -> Reply {
        let program = |app: App| {
            self.generation.child_program(parent, app.argv, app.ranks, app.env, &app.wdir)
        };
        let programs = apps.into_iter().map(program).collect();
        let question = Question::Spawn { programs, preset: Vec::new() };
        let Answer::Spawned(first) = self.ask(parent, question, Refusal::FailedToLaunch).await?
        else {
            return Err(Refusal::FailedToLaunch);
        };
        Ok(Some(Value::text(self.generation.name_of_world(first))))
    }
}
