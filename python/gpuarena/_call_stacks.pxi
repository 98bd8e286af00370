# Gives pools with the option `call_stacks` the Python stack of each request that comes through this package. Any other
# caller may hold a lock that the GIL's owner is waiting for, so it gets its native stack.

from posix.unistd cimport usleep

cdef extern from *:
    """
    static _Atomic int walkers, is_exiting;
    static int add_walkers(int count) { return walkers += count; }
    """
    int add_walkers(int count) nogil
    bint is_exiting

cdef extern from "Python.h":
    void *PyGILState_GetThisThreadState() nogil
    void *PyEval_GetFrame()

cdef str PACKAGE = os.path.dirname(__file__) + os.sep
# Maps a place in some code to its frame, and to the code, which keeps its id from being reused.
cdef dict known_frames = {}

cdef struct Place:
    void *code
    long instruction
    uintptr_t frame

# The latest answers of that map, since a look-up there costs more than all the rest of a walk.
cdef Place[4093] recent


cdef uintptr_t interned(frame, code, instruction) except? 0:
    """Returns 0 for this package's own frames."""
    place = id(code), instruction
    known = known_frames.get(place)
    if known is None:
        function, file = [text.encode("utf8", "backslashreplace") for text in (code.co_name, code.co_filename)]
        is_ours = code.co_filename.startswith(PACKAGE)
        address = 0 if is_ours else <uintptr_t>gpuarena_intern_frame(function, file, frame.f_lineno or 0)
        known = known_frames[place] = address, code
    return known[0]


cdef uintptr_t frame_for(frame) except? 0:
    code = frame.f_code
    cdef long instruction = frame.f_lasti
    cdef Place *place = &recent[(<uintptr_t><void *>code + <uintptr_t>instruction) % 4093]
    if place.code != <void *>code or place.instruction != instruction:
        place[0] = Place(<void *>code, instruction, interned(frame, code, instruction))
    return place.frame


cdef size_t walk_stack(const gpuarena_frame **frames, size_t capacity) noexcept with gil:
    cdef size_t count = 0
    cdef void *innermost = PyEval_GetFrame()
    frame = <object>innermost if innermost else None
    while frame is not None and count < capacity:
        frames[count] = <const gpuarena_frame *>frame_for(frame)
        count += frames[count] != NULL
        frame = frame.f_back
    return count


cdef size_t python_stack(const gpuarena_frame **frames, size_t capacity, void *user) noexcept nogil:
    if not thread_may_take_gil or not PyGILState_GetThisThreadState():
        return 0
    add_walkers(1)
    cdef size_t count = 0 if is_exiting else walk_stack(frames, capacity)
    add_walkers(-1)
    return count


def stop_call_stacks():
    """Once Python exits, it ends a thread that asks for the GIL, and that must not happen inside the library."""
    global is_exiting
    is_exiting = True
    # A forked child may count a thread that it does not have, so the wait is bounded.
    for _ in range(1000):
        if add_walkers(0):
            with nogil:
                usleep(1000)


gpuarena_set_call_stack_source(python_stack, NULL)
atexit.register(stop_call_stacks)
