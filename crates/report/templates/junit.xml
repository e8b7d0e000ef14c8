<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="ferrybench" tests="{{ cases.len() }}" failures="{{ self.count("failure") }}" errors="{{ self.count("error") }}" skipped="{{ self.count("skipped") }}">
    {%- for case in cases %}
    <testcase classname="{{ case.class }}" name="{{ case.name }}">
      {%- if let Some(element) = case.element %}<{{ element }} message="{{ case.message }}"/>{% endif -%}
    </testcase>
    {%- endfor %}
    <system-out>{{ log }}</system-out>
  </testsuite>
</testsuites>
