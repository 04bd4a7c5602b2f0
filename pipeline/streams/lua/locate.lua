-- Tells an owner where its jobs are, and renews the expiry of its keys.
-- Returns nil if Redis has lost writes. Otherwise, for each id: its stream, 'done' or 'unknown'.

local reply = ARGV[1]
local ttl_ms = ARGV[2]
local producer = ARGV[3]
local last_seq = ARGV[4]
local seq = ARGV[5]
local FIRST_ID = 6

if not has_producer_seq(producer, last_seq) then
  note_data_loss()
  return false
end
ignore_maxmemory()
extend_ttl(reply, ttl_ms)
set_producer_seq(reply, producer, seq)

-- To its owner, a job in a backlog waits for that backlog's stage.
local stage_of_backlog = {}
for stream, backlog in pairs(backlogs()) do stage_of_backlog[backlog] = stream end

local streams = {}
for i = FIRST_ID, #ARGV do
  local id = ARGV[i]
  local location = get_location(reply, id)
  if location then
    streams[#streams + 1] = stage_of_backlog[location.stream] or location.stream
  elseif is_committed(reply, id) then
    streams[#streams + 1] = 'done'
  else
    streams[#streams + 1] = 'unknown'
  end
end
return streams
