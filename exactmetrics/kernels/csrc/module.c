/* The Python module: it checks each call's arguments, and runs the version for the chosen vector instructions. */
#include <Python.h>

#include "extension.h"

Function *exported;

static const char *const LEVEL_NAMES[LEVELS] = {"portable", "avx2", "avx512", "avx512_vnni"};
static Level chosen_level;

static Level best_level(void) {
#if X86
#define HAS __builtin_cpu_supports
    if (!HAS("avx2") || !HAS("fma")) return PORTABLE;
    if (!HAS("avx512f") || !HAS("avx512bw") || !HAS("avx512dq") || !HAS("avx512vl")) return AVX2;
    return HAS("avx512vnni") ? AVX512_VNNI : AVX512;
#else
    return PORTABLE;
#endif
}

/* The type of a buffer's elements; 0 for any other, and for a byte order that is not the machine's own. */
static int element_type(const Py_buffer *view) {
    const char *format = view->format ? view->format : "B";
    if (*format == '@' || *format == '=') format++;
    if (!format[0] || format[1]) return 0;
    int width = view->itemsize == 8 ? 3 : view->itemsize == 4 ? 2 : view->itemsize == 2 ? 1 : 0;
    if (view->itemsize != 1 << width) return 0;
    if (strchr("bhilq", *format)) return INT8 << width;
    if (strchr("BHILQ", *format)) return UINT8 << width;
    return *format == '?' ? BOOL : *format == 'f' ? FLOAT32 : *format == 'd' ? FLOAT64 : 0;
}

typedef struct {
    Py_buffer view;
    uintptr_t first, end;  /* the addresses between which its elements lie */
} Buffer;

/* Describes a buffer in `argument`, or returns what is wrong with it. `sizes` has, by letter, 1 + the size of each axis seen. */
static const char *read_array(const Parameter *parameter, Buffer *buffer, int64_t *sizes, Argument *argument) {
    const Py_buffer *view = &buffer->view;
    argument->type = element_type(view);
    argument->data = view->buf;
    if (!(argument->type & parameter->accepts)) return "has the wrong dtype";
    if (view->ndim > MOST_AXES || (size_t)view->ndim != strlen(parameter->axes)) return "has the wrong number of axes";
    if (parameter->accepts & OUTPUT && view->readonly) return "is read-only";
    if (!(parameter->accepts & STRIDED) && !PyBuffer_IsContiguous(view, 'C')) return "is not contiguous";
    if (view->len && (uintptr_t)view->buf % view->itemsize) return "is not aligned";
    buffer->first = (uintptr_t)view->buf;
    buffer->end = buffer->first + view->itemsize;
    for (int axis = 0; axis < view->ndim; axis++) {
        int letter = parameter->axes[axis] & 127;
        int64_t size = view->shape[axis], stride = size > 1 && view->len ? view->strides[axis] : view->itemsize;
        if (!sizes[letter]) sizes[letter] = 1 + (letter >= '0' && letter <= '9' ? letter - '0' : size);
        if (sizes[letter] != 1 + size) return "has the wrong shape";
        if (stride % view->itemsize) return "is not aligned";
        argument->shape[axis] = size;
        argument->strides[axis] = stride / view->itemsize;
        *(stride < 0 ? &buffer->first : &buffer->end) += stride * (size - 1);
    }
    if (!view->len) buffer->first = buffer->end = 0;
    return NULL;
}

static bool refuse(const Function *function, int position, const char *problem) {
    PyErr_Format(PyExc_ValueError, "%s: `%s` %s.", function->name, function->parameters[position].name, problem);
    return false;
}

/* Fills `call`, or sets an exception. Either way, the caller must release `buffers`. */
static bool read_arguments(const Function *function, PyObject *const *objects, int count, Buffer *buffers, Call *call) {
    int64_t sizes[128] = {0};
    for (int i = 0; i < count; i++) {
        const Parameter *parameter = &function->parameters[i];
        Argument *argument = &call->arguments[i];
        if (parameter->accepts & INTEGER) {
            argument->integer = PyLong_AsLongLong(objects[i]);
        } else if (parameter->accepts & REAL) {
            argument->real = PyFloat_AsDouble(objects[i]);
        } else if (objects[i] != Py_None || !(parameter->accepts & OR_NONE)) {
            if (PyObject_GetBuffer(objects[i], &buffers[i].view, PyBUF_RECORDS_RO) < 0) return false;
            const char *problem = read_array(parameter, &buffers[i], sizes, argument);
            if (problem) return refuse(function, i, problem);
        }
        if (PyErr_Occurred()) return false;
    }
    for (int i = 0; i < count; i++) {
        if (!(function->parameters[i].accepts & OUTPUT)) continue;
        for (int j = 0; j < count; j++)
            if (i != j && buffers[i].first < buffers[j].end && buffers[j].first < buffers[i].end)
                return refuse(function, i, "overlaps another argument");
    }
    return true;
}

static PyObject *call_function(PyObject *capsule, PyObject *const *objects, Py_ssize_t given) {
    const Function *function = PyCapsule_GetPointer(capsule, NULL);
    int count = 0;
    while (function->parameters[count].name) count++;
    if (given != count) return PyErr_Format(PyExc_TypeError, "%s takes %d arguments, got %zd.", function->name, count, given);

    Buffer buffers[MOST_ARGUMENTS];
    memset(buffers, 0, count * sizeof *buffers);
    Call call = {0};
    PyObject *result = NULL;
    if (read_arguments(function, objects, count, buffers, &call)) {
        int64_t (*version)(Call *) = function->versions[chosen_level];
        PyThreadState *thread = PyEval_SaveThread();
        int64_t value = version(&call);
        PyEval_RestoreThread(thread);
        result = call.error ? PyErr_Format(PyExc_ValueError, "%s: %s.", function->name, call.error) : PyLong_FromLongLong(value);
    }
    for (int i = 0; i < count; i++) PyBuffer_Release(&buffers[i].view);
    return result;
}

static PyObject *levels(PyObject *module, PyObject *unused) {
    PyObject *all = Py_BuildValue("ssss", LEVEL_NAMES[0], LEVEL_NAMES[1], LEVEL_NAMES[2], LEVEL_NAMES[3]);
    PyObject *supported = all ? PyTuple_GetSlice(all, 0, best_level() + 1) : NULL;
    Py_XDECREF(all);
    return supported;
}

static PyObject *set_level(PyObject *module, PyObject *name) {
    for (Level level = PORTABLE; PyUnicode_Check(name) && level <= best_level(); level++) {
        if (PyUnicode_CompareWithASCIIString(name, LEVEL_NAMES[level])) continue;
        chosen_level = level;
        return Py_BuildValue("");
    }
    return PyErr_Format(PyExc_ValueError, "This processor has no level %R.", name);
}

static int add_functions(PyObject *module) {
    static PyMethodDef method = {"compiled", (PyCFunction)(void (*)(void))call_function, METH_FASTCALL, NULL};
    for (Function *function = exported; function; function = function->next) {
        PyObject *capsule = PyCapsule_New(function, NULL, NULL);
        PyObject *callable = capsule ? PyCFunction_New(&method, capsule) : NULL;
        int status = PyModule_AddObjectRef(module, function->name, callable);
        Py_XDECREF(capsule);
        Py_XDECREF(callable);
        if (status < 0) return -1;
    }
    PyObject *checksum = PyLong_FromUnsignedLong(SOURCES);
    int status = PyModule_AddObjectRef(module, "_SOURCES", checksum);
    Py_XDECREF(checksum);
    return status;
}

PyMODINIT_FUNC PyInit__compiled(void) {
    static PyMethodDef methods[] = {
        {"_levels", levels, METH_NOARGS, "The levels of vector instructions that this processor has, from lowest to highest."},
        {"_set_level", set_level, METH_O, "Chooses the level for all later calls."},
        {0},
    };
    static PyModuleDef_Slot slots[] = {
        {Py_mod_exec, (void *)add_functions},
#ifdef Py_GIL_DISABLED
        {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
        {0},
    };
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = methods, .m_slots = slots};
    return PyModuleDef_Init(&module);
}
