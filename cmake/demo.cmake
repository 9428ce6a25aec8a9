# The default model, laid out beside the programs as it is once installed.
file(GLOB model_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} models/kimi-nano/*)
foreach(file IN LISTS model_files)
  configure_file(${file} share/kimid/${file} COPYONLY)
endforeach()
