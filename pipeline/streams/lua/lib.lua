-- Shared functions, put in front of every script. KEYS[1] is the run's key prefix, which holds its hash tag.
--
-- The keys of a run:
--   stage:STAGE    stream  jobs that wait for a stage, or that one of its workers holds
--   backlog        stream  jobs for `results` that pacing has not yet admitted to the generate stage
--   backlog:episode  stream  the same for the episode stage; `episode:NAME` has backlog:episode:NAME
--   reply:NAME     stream  outcomes: `results` for trainers, and one for each awaiting client
--   ledger:REPLY   hash    job id -> "cost stream entry", until the job's owner has the outcome; if the job
--                          has images, their bytes follow
--   load:REPLY     hash    the jobs and bytes that count against that reply stream's budget; for `results`
--                          also `max_bytes`, and the bytes of results that are still `unread`
--   leases:STREAM  zset    consumer -> when its lease on all of its jobs expires
--   info:STREAM    hash    consumer -> the JSON of its last heartbeat
--   served         set     the streams that have a consumer
--   roster         hash    stream -> the first report of the consumer that joined it last
--   loading:STREAM string  when a worker began to load, until one joins
--   silent         zset    "STREAM CONSUMER" -> when its lease expired; info:silent has its last report
--   producers      zset    producer for `results` -> when its lease expires
--   data_lost      string  when Redis was last found to have lost data
--   named_stages   set     the `kind:name` streams that groups were sent to
--   inbox:NAME     stream  a channel's messages, such as the steps of split sessions
--   clock:STREAM   hash    when a consumer was last `seen`, and from when expired leases are `trusted`
--   saved:STREAM:ENTRY  string  the job's progress records, appended
--   saved:STREAM   hash    entry:at -> the attempt that last saved; entry -> a whole job, from release 1
--   moved:STREAM   hash    entry -> the workers that failed it; entry:proven -> how many of them had
--                          completed their last job; entry:moves -> how often it was handed over;
--                          entry:delay -> the ms until its next try in an outage; entry:waited -> their sum
--   refuted:STREAM hash    worker -> how many jobs that it failed were then completed by another
--   rates:STREAM   zset    worker -> its tokens/s while busy, or 0 if it is idle and has never been measured
--   steps:STREAM   hash    worker -> its seconds for one step
--   bell:STREAM    list    at most one item, which wakes one idle consumer
--   bell:STREAM:for:WORKER  list  the same for one worker
--   affinity:KEY   string  the worker that took the last job of a session, or the last first job of a group
--   policy         stream  the latest version's announcement, under the id VERSION-0
--   promised       string  the version that a publisher is writing now
--   layout         string  the names and shapes of the generate workers' weights
--   paced          string  present if the trainers bound staleness
--   stale:BACKLOG  list    the ids of that backlog's regenerated groups, which start first
--   regenerating   zset    such a group that has started -> the version that it started on
--   prompts        hash    id of a job for `results` -> the digest of its prompt; prompts:done has those of `done`
--   wants          hash    trainer -> how many groups may be in flight for it
--   pacing_lease   string  present while a trainer that bounds staleness is alive
--   had_workers    string  present once a paced stage has had a worker, so only a data loss removes it
--   recovering     string  present for two heartbeats after a worker finds that Redis has lost its data
--   publishers     zset    the one publisher -> when its report, in the hash info:publishers, expires
--   experiment     string  the name by which a publisher on a new Redis finds its old versions in the store
--   first_version  string  the first version of the latest publisher
--   commits:TRAINER    zset    the ids that a trainer with checkpoints committed most recently
--   keeper:CHECKPOINT  string  the rank whose states list the ids of the checkpoint that all resumed from
--   witness:NAME   string  the sequence number of a producer's latest call
--   done           zset    the most recently committed ids
--   dead           stream  dead letters
--   image:HASH     string  an image's file; it has an expiry unless a job or a dead letter holds it
--   images:REPLY   hash    job id -> the hashes that it was submitted with and, after ";", those that workers
--                          added; images:dead has the same by a dead letter's entry
--   image_holders  hash    hash -> how many jobs and dead letters hold that image
--   image_clients  set     the awaiting clients whose jobs hold images
--   lost_images    set     held images that someone waits for, as their file is missing
--   counts         hash    totals for `status`
--   history:groups   stream  copies of the latest outcomes; the list history:sizes has their entries, sizes
--                            and images, and history:failures has those of the jobs that failed
--   history:images   hash    hash -> how many of those outcomes show that image
--   history:figures  list    the JSON of each interval's figures
--   history:bytes    hash    how much of its budget each of those lists uses
--
-- The invariant: an entry is live only while its owner's ledger points to it. So a job is in one place,
-- and deleting its ledger line, or letting the ledger expire, cancels it.

local run = KEYS[1]
local GROUP = 'rollstream'
local RESULTS = 'results'
local RESULTS_STREAM = 'reply:' .. RESULTS
local DEAD = 'dead' -- the stream of dead letters, and the owner of their images
-- Pseudo-consumers hold the jobs that were given up. Their lease always ends at 0.
local RELEASED = 'released' -- for any consumer
local FROM = 'from:' -- and a worker's name: for any worker but that one
local SILENT_MS = 600000 -- for how long `status` shows a consumer whose lease has expired

-- Stages

-- The kinds of stage, as in protocol/stages.py. A kind is paced if it has a backlog stream.
local KINDS = {
  generate = { backlog = 'backlog', saves_progress = true, takes_groups = true },
  episode = { backlog = 'backlog:episode', saves_progress = true, takes_groups = true, calls = 'generate' },
  reward = { saves_progress = true, takes_groups = true },
  reference = { takes_groups = true },
  split = {},
}

-- Returns the properties of a `stage:KIND[:NAME]` stream. Any other stream has none.
local function kind_of(stream)
  return KINDS[string.match(stream, '^stage:([^:]+)') or ''] or {}
end

-- Returns the backlog of a paced stage's stream, or nil. A named stage has one of its own.
local function backlog_of(stream)
  local backlog = kind_of(stream).backlog
  return backlog and backlog .. string.match(stream, '^stage:[^:]+(.*)$')
end

-- Returns the backlog of each paced stage, by the stage's stream.
local function backlogs()
  local found = {}
  for name, kind in pairs(KINDS) do found['stage:' .. name] = kind.backlog end
  for _, stream in ipairs(redis.call('SMEMBERS', run .. 'named_stages')) do found[stream] = backlog_of(stream) end
  return found
end

-- Basics

-- Returns the server's time in ms.
local function now()
  local time = redis.call('TIME')
  return tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
end

-- Lets this script run when Redis is over maxmemory, which Redis allows once a script has written.
-- Scripts that drain the queues call this first.
local function ignore_maxmemory()
  redis.call('DEL', run .. 'nothing')
end

-- Turns {field, value, field, value, ...} into a table.
local function to_map(flat)
  local map = {}
  for i = 1, #flat, 2 do map[flat[i]] = flat[i + 1] end
  return map
end

-- Adds one to a total that `status` shows.
local function count(name)
  redis.call('HINCRBY', run .. 'counts', name, 1)
end

local woken = {} -- the streams that this call has woken already

-- Wakes one idle consumer of a stream.
local function wake(stream)
  if woken[stream] then return end
  woken[stream] = true
  local key = run .. 'bell:' .. stream
  if redis.call('EXISTS', key) == 0 then
    redis.call('RPUSH', key, 1)
    redis.call('PEXPIRE', key, 5000)
  end
end

-- Images. A list of them is a string of their hashes, with commas between them.

local HISTORY_TTL_SECONDS = 86400 -- since the last write

-- Returns the images that a job was submitted with, and those that workers have added.
local function images_of(owner, id)
  return string.match(redis.call('HGET', run .. 'images:' .. owner, id) or '', '^([^;]*);?(.*)$')
end

local function image_set(hashes)
  local set = {}
  for hash in string.gmatch(hashes, '%x+') do set[hash] = true end
  return set
end

-- Adds to the table `missing` those of the images that Redis lacks.
local function find_missing(hashes, missing)
  for hash in string.gmatch(hashes, '%x+') do
    if redis.call('EXISTS', run .. 'image:' .. hash) == 0 then missing[#missing + 1] = hash end
  end
  return missing
end

-- Deletes an image that no job holds. One that the history shows gets the history's expiry instead.
local function collect_image(hash)
  if redis.call('HEXISTS', run .. 'image_holders', hash) == 1 then return end
  if redis.call('HEXISTS', run .. 'history:images', hash) == 1 then
    redis.call('EXPIRE', run .. 'image:' .. hash, HISTORY_TTL_SECONDS)
  else
    redis.call('DEL', run .. 'image:' .. hash)
  end
end

-- Makes a job hold exactly these images. Returns how many more bytes it holds than before.
local function set_images(owner, id, hashes)
  local key = run .. 'images:' .. owner
  local old, new = image_set(redis.call('HGET', key, id) or ''), image_set(hashes)
  local bytes = 0
  for hash in pairs(new) do
    if not old[hash] then
      bytes = bytes + redis.call('STRLEN', run .. 'image:' .. hash)
      redis.call('HINCRBY', run .. 'image_holders', hash, 1)
      redis.call('PERSIST', run .. 'image:' .. hash)
    end
  end
  for hash in pairs(old) do
    if not new[hash] then
      bytes = bytes - redis.call('STRLEN', run .. 'image:' .. hash)
      if redis.call('HINCRBY', run .. 'image_holders', hash, -1) <= 0 then
        redis.call('HDEL', run .. 'image_holders', hash)
        collect_image(hash)
      end
    end
  end
  if next(new) then redis.call('HSET', key, id, hashes) else redis.call('HDEL', key, id) end
  if owner ~= RESULTS and owner ~= DEAD then
    redis.call(redis.call('EXISTS', key) == 1 and 'SADD' or 'SREM', run .. 'image_clients', owner)
  end
  return bytes
end

-- The ledger

-- Returns a job's location, {cost, stream, entry, image_bytes}, or nil if its owner has no such job.
-- `image_bytes` is nil for a job without images, which so costs no command on their keys.
local function get_location(reply, id)
  local line = redis.call('HGET', run .. 'ledger:' .. reply, id)
  if not line then return nil end
  local cost, stream, entry, image_bytes = string.match(line, '^(%d+) (%S+) (%S+) ?(%S*)$')
  return { cost = cost, stream = stream, entry = entry, image_bytes = tonumber(image_bytes) }
end

local function set_location(reply, id, location)
  local line = location.cost .. ' ' .. location.stream .. ' ' .. location.entry
  if location.image_bytes then line = line .. ' ' .. location.image_bytes end
  redis.call('HSET', run .. 'ledger:' .. reply, id, line)
end

-- Returns the job's location if this entry is the live one, and otherwise nil.
local function live_location(reply, id, stream, entry)
  local location = get_location(reply, id)
  if location and location.stream == stream and location.entry == entry then return location end
end

-- Returns the body of an entry, or '' if it is gone.
local function body_of(stream, entry)
  local item = redis.call('XRANGE', run .. stream, entry, entry)[1]
  return item and to_map(item[2]).body or ''
end

-- Gives a job's cost back to its reply stream's budget, and sets the location's cost to 0.
-- A caller that has the job's `body` passes it, which saves reading it.
local function refund(reply, location, body)
  if location.cost == '0' then return end
  local load = run .. 'load:' .. reply
  redis.call('HINCRBY', load, 'bytes', '-' .. location.cost)
  if location.stream == RESULTS_STREAM then
    local size = #(body or body_of(location.stream, location.entry)) + (location.image_bytes or 0)
    -- Results that release 1 stored were not counted.
    if redis.call('HINCRBY', load, 'unread', 0 - size) < 0 then redis.call('HDEL', load, 'unread') end
  end
  if redis.call('HINCRBY', load, 'jobs', -1) <= 0 then redis.call('DEL', load) end
  location.cost = '0'
end

-- True if the results that no trainer has taken fill the budget. A job is charged only what it weighs at
-- submission, so this is what bounds the memory of the run.
local function results_fill_budget()
  local load = redis.call('HMGET', run .. 'load:' .. RESULTS, 'unread', 'max_bytes')
  return load[1] and load[2] and tonumber(load[1]) >= tonumber(load[2])
end

-- Renews the expiry of an awaiting client's keys. Those of `results` never expire.
local function extend_ttl(reply, ttl_ms)
  if reply == RESULTS then return end
  for _, prefix in ipairs({ 'ledger:', 'load:', 'reply:' }) do
    redis.call('PEXPIRE', run .. prefix .. reply, ttl_ms)
  end
end

-- Moving jobs

-- Adds a job to a stream, and points the ledger to the new entry. The job keeps the cost and the image bytes of
-- `from`, its last location. Any further arguments are fields of the entry.
local function append(stream, job, from, ...)
  local entry = redis.call('XADD', run .. stream, '*', 'id', job.id, 'reply', job.reply,
    'route', job.route or '', 'body', job.body, 'code', job.code or '', 'message', job.message or '',
    'affinity', job.affinity or '', ...)
  set_location(job.reply, job.id, { cost = from.cost, stream = stream, entry = entry, image_bytes = from.image_bytes })
end

local expiring = {} -- the reply streams whose expiry this call has set already

-- Sends an outcome to its owner. An awaiting client's reply stream expires with its ledger.
local function send_to_owner(job, from)
  local stream = 'reply:' .. job.reply
  if from.image_bytes then -- an awaiting client fetches the images that workers added before it decodes the job
    append(stream, job, from, 'added_images', (select(2, images_of(job.reply, job.id))))
  else
    append(stream, job, from)
  end
  if job.reply == RESULTS then
    redis.call('HINCRBY', run .. 'load:' .. RESULTS, 'unread', #job.body + (from.image_bytes or 0))
    wake(stream)
  elseif not expiring[stream] then
    expiring[stream] = true
    local ttl_ms = redis.call('PTTL', run .. 'ledger:' .. job.reply)
    if ttl_ms >= 0 then redis.call('PEXPIRE', run .. stream, ttl_ms + 1) end
  end
end

-- Sends a job to the next stage of its route or, if it failed or has none left, to its owner.
-- A new job for the trainers that starts at a paced stage goes to that stage's backlog.
local function forward(job, from, is_new)
  local stage, rest = string.match(job.route or '', '^([%w_:-]+),?(.*)$')
  if not stage or (job.code or '') ~= '' then return send_to_owner(job, from) end

  local stream = 'stage:' .. stage
  local kind = kind_of(stream)
  job.route = rest
  if is_new and job.reply == RESULTS and kind.backlog then
    append(backlog_of(stream), job, from)
  else
    append(stream, job, from)
  end
  local is_named = not KINDS[stage]
  if is_named and kind.takes_groups then redis.call('SADD', run .. 'named_stages', stream) end
  wake(stream)
end

local function progress_key(stream, entry)
  return run .. 'saved:' .. stream .. ':' .. entry
end

-- Acknowledges and deletes an entry, with all that was stored about it.
local function delete_entry(stream, entry)
  local is_stage = string.sub(stream, 1, 6) == 'stage:'
  if is_stage or stream == RESULTS_STREAM then redis.pcall('XACK', run .. stream, GROUP, entry) end
  redis.call('XDEL', run .. stream, entry)
  if is_stage then
    redis.call('HDEL', run .. 'moved:' .. stream, entry, entry .. ':proven', entry .. ':moves',
      entry .. ':delay', entry .. ':waited')
  end
  if kind_of(stream).saves_progress then
    redis.call('DEL', progress_key(stream, entry))
    redis.call('HDEL', run .. 'saved:' .. stream, entry, entry .. ':at')
  end
end

-- Deletes a job wherever it is, and frees its budget and its images.
local function delete_job(reply, id)
  local location = get_location(reply, id)
  if location then
    refund(reply, location)
    if location.image_bytes then set_images(reply, id, '') end
    delete_entry(location.stream, location.entry)
    redis.call('HDEL', run .. 'ledger:' .. reply, id)
  end
end

local function is_committed(reply, id)
  return reply == RESULTS and redis.call('ZSCORE', run .. 'done', id)
end

-- Consumers and their leases

-- Creates the stream's consumer group if it is missing. The group starts at 0, so that it reads jobs that
-- were sent before the first worker came, or after Redis lost its data.
local function ensure_group(stream)
  local probe = redis.pcall('XPENDING', run .. stream, GROUP, '-', '+', 1)
  if type(probe) ~= 'table' or probe.err then
    redis.pcall('XGROUP', 'CREATE', run .. stream, GROUP, '0', 'MKSTREAM')
  end
end

-- Returns {entry, consumer, idle ms, deliveries} for up to `limit` entries that a consumer holds.
local function held_by(stream, consumer, limit)
  return redis.call('XPENDING', run .. stream, GROUP, '-', '+', limit, consumer)
end

-- True if the consumer holds the entry from this very attempt. This fences off one that lost its lease.
local function holds(stream, consumer, entry, attempt)
  local found = redis.pcall('XPENDING', run .. stream, GROUP, entry, entry, 1)
  local pending = type(found) == 'table' and found[1]
  return pending and pending[2] == consumer and pending[4] == tonumber(attempt)
end

-- Returns how many entries a consumer holds. Workers are many and hold few; trainers are few and may hold many.
local function count_held(stream, consumer)
  if stream ~= RESULTS_STREAM then return #held_by(stream, consumer, 1000000) end
  for _, row in ipairs(redis.call('XPENDING', run .. stream, GROUP)[4] or {}) do
    if row[1] == consumer then return tonumber(row[2]) end
  end
  return 0
end

-- Gives a held job to a pseudo-consumer. `attempts` is how many of its deliveries count against it.
local function release(stream, entry, attempts, to)
  redis.call('XCLAIM', run .. stream, GROUP, to, 0, entry, 'RETRYCOUNT', attempts, 'JUSTID')
  redis.call('ZADD', run .. 'leases:' .. stream, 0, to)
  wake(stream)
end

-- Returns the set of the workers that have failed a job by their own fault.
local function failed_by(stream, entry)
  local workers = {}
  for name in string.gmatch(redis.call('HGET', run .. 'moved:' .. stream, entry) or '', '[^\n]+') do
    workers[name] = true
  end
  return workers
end

-- True if each of a set of workers is in the set `failed`.
local function all_have_failed(workers, failed)
  for worker in pairs(workers) do
    if not failed[worker] then return false end
  end
  return true
end

local serving_by_stream = {} -- the results of `serving_workers` in this call

-- Returns the set of a stream's live workers that take jobs.
local function serving_workers(stream)
  if serving_by_stream[stream] then return serving_by_stream[stream] end
  local serving = {}
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', run .. 'leases:' .. stream, now(), '+inf')) do
    local info = redis.call('HGET', run .. 'info:' .. stream, worker) or '{}'
    if cjson.decode(info).refusing ~= true then serving[worker] = true end
  end
  serving_by_stream[stream] = serving
  return serving
end

-- Returns the time in which every live consumer sends at least two heartbeats.
local function two_heartbeats_ms(lease_ms)
  return math.min(lease_ms / 2, 2000)
end

-- Notes that a consumer was seen, and returns whether expired leases can be trusted. They cannot just after a
-- time in which no consumer was seen: the server may have stalled, or its clock may have stepped forward.
local function leases_trusted(stream, time, lease_ms)
  local key = run .. 'clock:' .. stream
  local clock = redis.call('HMGET', key, 'seen', 'trusted')
  local grace = math.ceil(two_heartbeats_ms(lease_ms))
  local trusted_from = math.min(tonumber(clock[2] or 0), time + grace)
  if clock[1] and time - clock[1] > grace then trusted_from = time + grace end
  redis.call('HSET', key, 'seen', time, 'trusted', trusted_from)
  return time >= trusted_from
end

-- True if a consumer of a paced stage has sent a heartbeat, and Redis has lost its data since.
local function lost_data(stream, registered)
  return registered and kind_of(stream).backlog and redis.call('EXISTS', run .. 'had_workers') == 0
end

local function forget_silent(member)
  redis.call('ZREM', run .. 'silent', member)
  redis.call('HDEL', run .. 'info:silent', member)
end

-- Starts or extends a consumer's lease, and stores what it reports.
local function heartbeat(stream, consumer, lease_ms, info)
  local time = now()
  leases_trusted(stream, time, lease_ms)
  redis.call('ZADD', run .. 'leases:' .. stream, time + lease_ms, consumer)
  if redis.call('HSET', run .. 'info:' .. stream, consumer, info) == 1 then -- it joins, or is back
    redis.call('HSET', run .. 'roster', stream, info)
    redis.call('DEL', run .. 'loading:' .. stream)
    forget_silent(stream .. ' ' .. consumer)
  end
  redis.call('SADD', run .. 'served', stream)
  if kind_of(stream).backlog then redis.call('SET', run .. 'had_workers', 1, 'NX') end
end

-- Deletes all that is stored about a consumer. It must hold no job.
local function remove_consumer(stream, consumer)
  redis.call('XGROUP', 'DELCONSUMER', run .. stream, GROUP, consumer)
  for _, zset in ipairs({ 'leases:', 'rates:' }) do redis.call('ZREM', run .. zset .. stream, consumer) end
  for _, hash in ipairs({ 'info:', 'refuted:', 'steps:' }) do
    redis.call('HDEL', run .. hash .. stream, consumer)
  end
  redis.call('HDEL', run .. 'wants', consumer)
  if redis.call('EXISTS', run .. 'leases:' .. stream) == 0 then
    redis.call('SREM', run .. 'served', stream)
    redis.call('DEL', run .. 'clock:' .. stream)
  end
end

-- Policy versions

-- Returns the latest announced version, and the JSON of its announcement if there is one.
local function announced_version()
  local last = redis.call('XREVRANGE', run .. 'policy', '+', '-', 'COUNT', 1)[1]
  if not last then return 0, nil end
  return tonumber(string.match(last[1], '^%d+')), last[2][2]
end

-- Returns the version that the trainer has reached, even if its files are not complete yet.
local function current_version()
  local announced = announced_version()
  local promised = tonumber(redis.call('GET', run .. 'promised') or 0)
  return math.max(announced, promised)
end

-- Detecting lost writes

local WITNESS_SECONDS = 86400

local function note_data_loss()
  ignore_maxmemory()
  redis.call('SET', run .. 'data_lost', now(), 'EX', 3600)
end

-- True if Redis has the producer's call number `seq`. Writes reach a replica or a file in order. So if a
-- producer's last call is here, all its jobs once were, and one that is gone now was committed, not lost.
local function has_producer_seq(producer, seq)
  return tonumber(redis.call('GET', run .. 'witness:' .. producer) or 0) >= tonumber(seq)
end

-- Stores the number of a producer's call, unless a later one is stored. Only `results` needs it.
local function set_producer_seq(reply, producer, seq)
  if reply == RESULTS and not has_producer_seq(producer, seq) then
    redis.call('SET', run .. 'witness:' .. producer, seq, 'EX', WITNESS_SECONDS)
  end
end
