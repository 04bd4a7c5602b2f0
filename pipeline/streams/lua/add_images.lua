-- Adds images to a job that this consumer holds, and counts them against the job's budget.
-- If Redis lacks any, it changes nothing and returns their hashes.

local stream = ARGV[1]
local consumer = ARGV[2]
local entry = ARGV[3]
local attempt = ARGV[4]
local reply = ARGV[5]
local id = ARGV[6]
local hashes = ARGV[7]

ignore_maxmemory()
local location = holds(stream, consumer, entry, attempt) and live_location(reply, id, stream, entry)
if not location then return {} end
local missing = find_missing(hashes, {})
if #missing > 0 then return missing end

local submitted, added = images_of(reply, id)
local held = image_set(submitted .. ',' .. added)
local all_added = added == '' and {} or { added }
for hash in string.gmatch(hashes, '%x+') do
  if not held[hash] then all_added[#all_added + 1] = hash end
end
local bytes = set_images(reply, id, submitted .. ';' .. table.concat(all_added, ','))
location.image_bytes = (location.image_bytes or 0) + bytes
location.cost = location.cost + bytes
set_location(reply, id, location)
redis.call('HINCRBY', run .. 'load:' .. reply, 'bytes', bytes)
return {}
