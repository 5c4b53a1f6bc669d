package schema

// key is a dict key that the model has a field for, or that is worked out from one.
type key uint8

const (
	keyAction key = iota
	keyActiveSize
	keyAddr
	keyAddress
	keyAllocatedSize
	keyAnnotations
	keyBlocks
	keyConf
	keyDevice
	keyDeviceFree
	keyDeviceTraces
	keyExpandable
	keyFilename
	keyFrames
	keyHistory
	keyHostSegments
	keyHostTraces
	keyLine
	keyName
	keyPoolID
	keyRealSize
	keyRequestedSize
	keySegmentPoolID
	keySegmentType
	keySegments
	keySettings
	keySize
	keyStage
	keyState
	keyStream
	keyTime
	keyTotalSize
	keyUserMetadata

	// The rest are ours.
	keyBackend
	keyCapacity
	keyCompleteFrom
	keyDevices
	keyDropped
	keyEvents
	keyFrom
	keyFromTime
	keyHeader
	keyHeld
	keyHolder
	keyLabel
	keyLimit
	keyNotes
	keyPaused
	keyPolicy
	keyPoolName
	keyPools
	keyProfiles
	keyRegistered
	keyRegistrations
	keyReleasing
	keySegmentID
	keySeq
	keySource
	keyTotals
	keyUntil
	keyUntilTime
	keyVersion

	keyCount // A keySet has room for 64 keys.
)

var keyNames = [keyCount]string{
	keyAction: "action", keyActiveSize: "active_size", keyAddr: "addr", keyAddress: "address",
	keyAllocatedSize: "allocated_size", keyAnnotations: "external_annotations", keyBlocks: "blocks",
	keyConf: "PYTORCH_CUDA_ALLOC_CONF", keyDevice: "device", keyDeviceFree: "device_free",
	keyDeviceTraces: "device_traces", keyExpandable: "is_expandable", keyFilename: "filename",
	keyFrames: "frames", keyHistory: "history", keyHostSegments: "host_segments", keyHostTraces: "host_traces",
	keyLine: "line", keyName: "name", keyPoolID: "pool_id", keyRealSize: "real_size",
	keyRequestedSize: "requested_size", keySegmentPoolID: "segment_pool_id", keySegmentType: "segment_type",
	keySegments: "segments", keySettings: "allocator_settings", keySize: "size", keyStage: "stage",
	keyState: "state", keyStream: "stream", keyTime: "time_us", keyTotalSize: "total_size",
	keyUserMetadata: "user_metadata",

	keyBackend: "backend", keyCapacity: "capacity", keyDevices: "devices", keyDropped: "dropped_events",
	keyEvents: "events", keyHeader: "segalloc", keyLabel: "label", keyLimit: "limit", keyPaused: "paused",
	keyPolicy: "policy", keyPoolName: "pool_name", keyPools: "pools", keyRegistered: "registered",
	keyReleasing: "releasing", keySegmentID: "segment_id", keySeq: "seq", keySource: "source", keyVersion: "version",
	keyRegistrations: "registrations", keyCompleteFrom: "complete_from_seq", keyHeld: "held", keyHolder: "holder",
	keyFrom: "from_seq", keyUntil: "until_seq", keyFromTime: "from_us", keyUntilTime: "until_us",
	keyNotes: "notes", keyProfiles: "profiles", keyTotals: "totals",
}

// String returns the key as a file spells it.
func (k key) String() string { return keyNames[k] }

// keySet has a bit for each key.
type keySet uint64

func (s keySet) has(k key) bool { return s>>(k&63)&1 != 0 }

func (s *keySet) add(k key) { *s |= 1 << (k & 63) }

func (s *keySet) remove(k key) { *s &^= 1 << (k & 63) }
