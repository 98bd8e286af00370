// TensorFlow is built with -fno-exceptions, and so is this file.
#include <gpuarena/tensorflow.hpp>
#include <gpuarena/tensorflow_pool.hpp>

#include "adapters/framework_bases.hpp"

template class gpuarena::tensorflow_allocator<sub_allocator_base>;
template class gpuarena::tensorflow_pool_allocator<allocator_base>;
